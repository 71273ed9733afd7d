package check

import (
	"reflect"
	"slices"
	"strings"
)

// Members returns the JSON names of the pointer fields that are set in the struct at union.
func Members[T any](union *T) []string {
	var set []string
	for field, value := range reflect.ValueOf(union).Elem().Fields() {
		if value.Kind() == reflect.Pointer && !value.IsNil() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			set = append(set, name)
		}
	}
	return set
}

// OneMember checks that exactly one pointer field of a union is set. noun says what its members are.
func (f Field) OneMember[T any](union *T, noun string) {
	set := Members(union)
	if len(set) == 0 {
		f.Missing("must specify a " + noun)
		return
	}
	for _, extra := range set[1:] {
		f.At(extra).Forbidden("may not specify more than 1 " + noun)
	}
}

// Selected checks that the member of a union which its discriminator selects is the only one set.
// The discriminator may be capitalized, as they usually are.
func (f Field) Selected(discriminator string, set []string) {
	if discriminator == "" {
		return
	}
	member := strings.ToLower(discriminator[:1]) + discriminator[1:]
	f.At(member).Require(slices.Contains(set, member))
	for _, other := range set {
		f.At(other).Forbid(other != member, "may not be set for this type")
	}
}
