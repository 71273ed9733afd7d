// Package check is the vocabulary in which kinds state their validation rules. A Field stands for one
// place in an object and collects errors under its path, so that a rule is usually one line.
package check

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// A Field is a place in the object being validated.
type Field struct {
	path *field.Path
	errs *field.ErrorList
}

// Object runs rules from the root of an object and returns what they found.
func Object(rules func(Field)) field.ErrorList {
	var errs field.ErrorList
	rules(Field{errs: &errs})
	return errs
}

// At descends to a named field.
func (f Field) At(name string, more ...string) Field {
	return Field{f.path.Child(name, more...), f.errs}
}

// Index descends to an item of a list.
func (f Field) Index(i int) Field { return Field{f.path.Index(i), f.errs} }

// Key descends to an entry of a map.
func (f Field) Key(key string) Field { return Field{f.path.Key(key), f.errs} }

// Path is the field's path, for the validators of other libraries.
func (f Field) Path() *field.Path { return f.path }

// Add records errors from other validators.
func (f Field) Add(errs ...*field.Error) { *f.errs = append(*f.errs, errs...) }

// Missing records that the field must be set.
func (f Field) Missing(detail string) { f.Add(field.Required(f.path, detail)) }

// Invalid records that the field's value is wrong.
func (f Field) Invalid(value any, detail string) { f.Add(field.Invalid(f.path, value, detail)) }

// Forbidden records that the field may not be set or changed.
func (f Field) Forbidden(detail string) { f.Add(field.Forbidden(f.path, detail)) }

// Duplicate records that the value was seen before.
func (f Field) Duplicate(value any) { f.Add(field.Duplicate(f.path, value)) }

// NotFound records that the value refers to nothing.
func (f Field) NotFound(value any) { f.Add(field.NotFound(f.path, value)) }

// Require records that the field is missing unless it is present, and returns present.
func (f Field) Require(present bool) bool {
	if !present {
		f.Missing("")
	}
	return present
}

// Want records that the value is invalid unless ok, and returns ok.
func (f Field) Want(ok bool, value any, detail string) bool {
	if !ok {
		f.Invalid(value, detail)
	}
	return ok
}

// Forbid records that the field is forbidden if it is present.
func (f Field) Forbid(present bool, detail string) {
	if present {
		f.Forbidden(detail)
	}
}

// Immutable records a change of the field's value.
func (f Field) Immutable(value, old any) {
	f.Want(equality.Semantic.DeepEqual(value, old), value, "field is immutable")
}

// MaxItems limits the length of a list, and returns whether it is within the limit.
func (f Field) MaxItems(count, limit int) bool {
	if count > limit {
		f.Add(field.TooMany(f.path, count, limit))
	}
	return count <= limit
}

// MaxBytes limits a size. The error does not quote the value.
func (f Field) MaxBytes(size, limit int) {
	if size > limit {
		f.Add(field.TooLong(f.path, "", limit))
	}
}

// A Format returns what is wrong with a string.
type Format func(string) []string

// Is checks the format of a value.
func (f Field) Is(value string, format Format) {
	for _, problem := range format(value) {
		f.Invalid(value, problem)
	}
}

// Required checks that a value is set and has the format.
func (f Field) Required(value string, format Format) {
	if f.Require(value != "") {
		f.Is(value, format)
	}
}

// Optional checks the format of a value if it is set.
func (f Field) Optional(value string, format Format) {
	if value != "" {
		f.Is(value, format)
	}
}

// All checks the format of each value in a list.
func (f Field) All(values []string, format Format) {
	for i, value := range values {
		f.Index(i).Is(value, format)
	}
}

// Each runs rules on every item of a list.
func (f Field) Each[T any](items []T, rules func(Field, *T)) {
	for i := range items {
		rules(f.Index(i), &items[i])
	}
}

// IfSet runs rules on an optional field that is present.
func (f Field) IfSet[T any](value *T, rules func(Field, *T)) {
	if value != nil {
		rules(f, value)
	}
}

// Enum checks that a value is one of those allowed.
func (f Field) Enum[T ~string](value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		f.Add(field.NotSupported(f.path, value, slices.Sorted(slices.Values(allowed))))
	}
}

// RequiredEnum is Enum for a field whose absence is reported as such.
func (f Field) RequiredEnum[T ~string](value T, allowed ...T) {
	if f.Require(value != "") {
		f.Enum(value, allowed...)
	}
}

// OptionalEnum is Enum for a field that may be nil.
func (f Field) OptionalEnum[T ~string](value *T, allowed ...T) {
	if value != nil {
		f.Enum(*value, allowed...)
	}
}

// Unique records a duplicate if seen has the value, and adds it.
func (f Field) Unique[T comparable](seen sets.Set[T], value T) {
	if seen.Has(value) {
		f.Duplicate(value)
	}
	seen.Insert(value)
}

type integer interface{ ~int | ~int32 | ~int64 }

// AtLeast checks the lower bound of a number that may be nil.
func (f Field) AtLeast[T integer](value *T, least T) {
	if value != nil {
		f.Want(*value >= least, *value, fmt.Sprintf("must be greater than or equal to %d", least))
	}
}

// Between checks both bounds of a number that may be nil.
func (f Field) Between[T integer](value *T, least, most T) {
	if value != nil {
		f.Want(*value >= least && *value <= most, *value, fmt.Sprintf("must be between %d and %d, inclusive", least, most))
	}
}
