package registry

import (
	"context"
	"maps"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"wherry.dev/wherry/apiserver/check"
)

// parts returns the declared parts, with status if the kind has one and does not declare it.
func (k Kind[T]) parts() map[string]Part[T] {
	parts := map[string]Part[T]{}
	if statusOf(empty[T]()).IsValid() {
		parts["status"] = Part[T]{Take: TakeStatus[T], Validate: k.ValidateStatus, Ignores: "spec"}
	}
	maps.Copy(parts, k.Parts)
	return parts
}

// TakeStatus is what a status subresource may change: the status, and the labels, annotations and
// finalizers that controllers write along with it.
func TakeStatus[T Object](into, from T) {
	statusOf(into).Set(statusOf(from))
	into.SetLabels(from.GetLabels())
	into.SetAnnotations(from.GetAnnotations())
	into.SetFinalizers(from.GetFinalizers())
}

type partStrategy[T Object] struct {
	strategy[T]
	part Part[T]
}

func (partStrategy[T]) AllowCreateOnUpdate(context.Context) bool { return false }

func (s partStrategy[T]) PrepareForUpdate(_ context.Context, obj, old runtime.Object) {
	sent, merged := obj.(T), old.DeepCopyObject().(T)
	s.part.Take(merged, sent)
	merged.SetManagedFields(sent.GetManagedFields())
	overwrite(sent, merged)
	s.finishUpdate(sent, old.(T))
}

func (s partStrategy[T]) ValidateUpdate(_ context.Context, obj, old runtime.Object) field.ErrorList {
	if s.part.Validate == nil {
		return nil
	}
	return check.Object(func(f check.Field) { s.part.Validate(f, obj.(T), old.(T)) })
}

func (partStrategy[T]) WarningsOnUpdate(context.Context, runtime.Object, runtime.Object) []string {
	return nil
}

func (s partStrategy[T]) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	return s.ignoring(s.part.Ignores)
}

// partStore serves get, update and patch for a Part.
type partStore struct{ store *genericregistry.Store }

func newPartStore[T Object](whole *Store[T], base strategy[T], part Part[T]) partStore {
	store := *whole.Store
	strategy := partStrategy[T]{strategy: base, part: part}
	store.UpdateStrategy, store.ResetFieldsStrategy = strategy, strategy
	store.BeginUpdate = beginUpdate(part.Begin)
	return partStore{&store}
}

func (p partStore) New() runtime.Object { return p.store.New() }

// Destroy leaves the shared storage to the whole resource.
func (partStore) Destroy() {}

func (p partStore) Get(ctx context.Context, name string, options *metav1.GetOptions) (runtime.Object, error) {
	return p.store.Get(ctx, name, options)
}

func (p partStore) Update(ctx context.Context, name string, update rest.UpdatedObjectInfo, admitCreate rest.ValidateObjectFunc,
	admitUpdate rest.ValidateObjectUpdateFunc, _ bool, options *metav1.UpdateOptions) (runtime.Object, bool, error) {
	return p.store.Update(ctx, name, update, admitCreate, admitUpdate, false, options)
}

func (p partStore) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	return p.store.GetResetFields()
}

func (p partStore) ConvertToTable(ctx context.Context, obj, options runtime.Object) (*metav1.Table, error) {
	return p.store.ConvertToTable(ctx, obj, options)
}
