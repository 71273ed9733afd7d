package registry

import (
	"context"
	"fmt"
	"reflect"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/generic"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/apiserver/table"
)

// A Store serves the usual verbs for one kind.
type Store[T Object] struct {
	*genericregistry.Store
	kind Kind[T]
}

// ShortNames are the abbreviations that kubectl accepts.
func (s *Store[T]) ShortNames() []string { return s.kind.ShortNames }

// Categories are the groups of kinds, such as "all", to which this one belongs.
func (s *Store[T]) Categories() []string { return s.kind.Categories }

// Delete removes an object, or marks it for removal.
func (s *Store[T]) Delete(ctx context.Context, name string, admit rest.ValidateObjectFunc, options *metav1.DeleteOptions) (runtime.Object, bool, error) {
	return s.Store.Delete(ctx, name, s.guard(admit), options)
}

// DeleteCollection deletes the objects that match.
func (s *Store[T]) DeleteCollection(ctx context.Context, admit rest.ValidateObjectFunc, options *metav1.DeleteOptions, list *metainternal.ListOptions) (runtime.Object, error) {
	return s.Store.DeleteCollection(ctx, s.guard(admit), options, list)
}

func (s *Store[T]) guard(admit rest.ValidateObjectFunc) rest.ValidateObjectFunc {
	if s.kind.AllowDelete == nil {
		return admit
	}
	return func(ctx context.Context, obj runtime.Object) error {
		if err := s.kind.AllowDelete(obj.(T)); err != nil {
			return apierrors.NewForbidden(s.DefaultQualifiedResource, obj.(T).GetName(), err)
		}
		return admit(ctx, obj)
	}
}

// Add serves a kind and its subresources.
func Add[T Object](v *Version, kind Kind[T]) *Store[T] {
	gvk := v.kindOf(empty[T]())
	newList := func() runtime.Object {
		list, _ := v.Scheme.New(gvk.GroupVersion().WithKind(gvk.Kind + "List"))
		return list
	}
	if kind.Default != nil {
		v.Scheme.AddTypeDefaultingFunc(empty[T](), func(obj any) { kind.Default(obj.(T)) })
	}
	if kind.Row == nil {
		kind.Row = func(obj T) table.Row { return table.Row{table.Name(obj), table.Age(obj)} }
	}
	strategy := newStrategy(v, kind)
	s := &Store[T]{kind: kind, Store: &genericregistry.Store{
		NewFunc:                   func() runtime.Object { return empty[T]() },
		NewListFunc:               newList,
		DefaultQualifiedResource:  schema.GroupResource{Group: v.Group, Resource: kind.Resource},
		SingularQualifiedResource: schema.GroupResource{Group: v.Group, Resource: strings.ToLower(gvk.Kind)},
		CreateStrategy:            strategy,
		UpdateStrategy:            strategy,
		DeleteStrategy:            strategy,
		ResetFieldsStrategy:       strategy,
		BeginCreate:               beginCreate(kind.Begin),
		BeginUpdate:               beginUpdate(kind.Begin),
		ReturnDeletedObject:       kind.ReturnDeleted,
		PredicateFunc:             kind.predicate,
		TableConvertor:            table.Convertor[T]{Empty: empty[T](), Row: kind.Row},
	}}
	if kind.GracePeriod != nil {
		s.DeleteStrategy = gracefulStrategy[T]{strategy}
	}
	if kind.TTL > 0 {
		s.TTLFunc = func(runtime.Object, uint64, bool) (uint64, error) { return uint64(kind.TTL.Seconds()), nil }
	}
	v.note(s.CompleteWithOptions(kind.storeOptions(v)))
	v.note(v.Scheme.AddFieldLabelConversionFunc(gvk, kind.checkFieldLabel))
	v.stores[reflect.TypeFor[T]()] = s

	var served rest.Storage = s
	if kind.Serve != nil {
		served = kind.Serve(s)
	}
	v.Serve(kind.Resource, served)
	for name, part := range kind.parts() {
		v.Serve(kind.Resource+"/"+name, newPartStore(s, strategy, part))
	}
	if kind.Scale != nil {
		v.Serve(kind.Resource+"/scale", newScaleStore(v, s))
	}
	return s
}

func (k Kind[T]) storeOptions(v *Version) *generic.StoreOptions {
	var claims store.ClaimFunc
	if k.Claims != nil {
		claims = func(obj runtime.Object) (store.Claims, error) { return k.Claims(obj.(T)) }
	}
	options := &generic.StoreOptions{
		RESTOptions: v.Backend.BuiltIn(v.StorageCodec(v.GroupVersion), v.GroupVersion, claims),
		AttrFunc:    k.attributes,
	}
	if k.IndexedField != "" {
		options.TriggerFunc = storage.IndexerFuncs{k.IndexedField: func(obj runtime.Object) string { return k.fields(obj.(T))[k.IndexedField] }}
	}
	return options
}

func (k Kind[T]) fields(obj T) fields.Set {
	set := fields.Set{}
	if k.Fields != nil {
		set = k.Fields(obj)
	}
	set["metadata.name"], set["metadata.namespace"] = obj.GetName(), obj.GetNamespace()
	return set
}

func (k Kind[T]) attributes(obj runtime.Object) (labels.Set, fields.Set, error) {
	typed, ok := obj.(T)
	if !ok {
		return nil, nil, fmt.Errorf("a %T is not one of %s", obj, k.Resource)
	}
	return typed.GetLabels(), k.fields(typed), nil
}

func (k Kind[T]) predicate(label labels.Selector, field fields.Selector) storage.SelectionPredicate {
	return storage.SelectionPredicate{Label: label, Field: field, GetAttrs: k.attributes}
}

func (k Kind[T]) checkFieldLabel(label, value string) (string, string, error) {
	if !k.fields(empty[T]()).Has(label) {
		return "", "", fmt.Errorf("field label not supported: %s", label)
	}
	return label, value, nil
}

func finishNothing(context.Context, bool) {}

func beginCreate[T Object](begin func(ctx context.Context, obj, old T) error) genericregistry.BeginCreateFunc {
	if begin == nil {
		return nil
	}
	return func(ctx context.Context, obj runtime.Object, _ *metav1.CreateOptions) (genericregistry.FinishFunc, error) {
		var none T
		return finishNothing, begin(ctx, obj.(T), none)
	}
}

func beginUpdate[T Object](begin func(ctx context.Context, obj, old T) error) genericregistry.BeginUpdateFunc {
	if begin == nil {
		return nil
	}
	return func(ctx context.Context, obj, old runtime.Object, _ *metav1.UpdateOptions) (genericregistry.FinishFunc, error) {
		return finishNothing, begin(ctx, obj.(T), old.(T))
	}
}
