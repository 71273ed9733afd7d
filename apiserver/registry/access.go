package registry

import (
	"context"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"
)

// The functions of this file are how the server's own parts reach objects. They go straight to the
// store, past authorization and admission. Unlike an informer they never lag and cost nothing while idle.

// StoreOf returns the store of a kind, which must have been declared.
func StoreOf[T Object](r *Registry) *Store[T] { return r.stores[reflect.TypeFor[T]()].(*Store[T]) }

func storeFor[T Object](ctx context.Context, r *Registry, namespace string) (context.Context, *Store[T]) {
	return withoutRequestInfo{request.WithNamespace(ctx, namespace)}, StoreOf[T](r)
}

// withoutRequestInfo keeps the store from naming the resource of the outer request in its errors.
type withoutRequestInfo struct{ context.Context }

func (c withoutRequestInfo) Value(key any) any {
	value := c.Context.Value(key)
	if _, isInfo := value.(*request.RequestInfo); isInfo {
		return nil
	}
	return value
}

// Get returns the current state of an object.
func Get[T Object](ctx context.Context, r *Registry, namespace, name string) (T, error) {
	ctx, store := storeFor[T](ctx, r, namespace)
	obj, err := store.Get(ctx, name, &metav1.GetOptions{})
	typed, _ := obj.(T)
	return typed, err
}

// List returns the objects of a namespace, or of all if that is empty.
func List[T Object](ctx context.Context, r *Registry, namespace string) ([]T, error) {
	return Select[T](ctx, r, namespace, fields.Everything())
}

// Exists reports whether a namespace has any object of a kind. It is as current as List, at half the cost.
func Exists[T Object](ctx context.Context, r *Registry, namespace string) (bool, error) {
	return r.Backend.HoldsAny(ctx, StoreOf[T](r).DefaultQualifiedResource, namespace)
}

// Select is List for the objects with certain fields.
func Select[T Object](ctx context.Context, r *Registry, namespace string, selector fields.Selector) ([]T, error) {
	ctx, store := storeFor[T](ctx, r, namespace)
	list, err := store.List(ctx, &metainternal.ListOptions{FieldSelector: selector})
	if err != nil {
		return nil, err
	}
	var items []T
	err = meta.EachListItem(list, func(item runtime.Object) error {
		items = append(items, item.(T))
		return nil
	})
	return items, err
}

// Create defaults, validates and stores an object.
func Create[T Object](ctx context.Context, r *Registry, obj T) error {
	ctx, store := storeFor[T](ctx, r, obj.GetNamespace())
	r.Scheme.Default(obj)
	_, err := store.Create(ctx, obj, nil, &metav1.CreateOptions{})
	return err
}

// Update applies change to the current state of an object. It writes nothing if nothing changes.
func Update[T Object](ctx context.Context, r *Registry, namespace, name string, change func(T)) error {
	ctx, store := storeFor[T](ctx, r, namespace)
	update := rest.DefaultUpdatedObjectInfo(nil, func(_ context.Context, _, old runtime.Object) (runtime.Object, error) {
		obj := old.DeepCopyObject().(T)
		change(obj)
		r.Scheme.Default(obj)
		return obj, nil
	})
	_, _, err := store.Update(ctx, name, update, nil, nil, false, &metav1.UpdateOptions{})
	return err
}

// Rewrite is Store.Rewrite for the server's own parts.
func Rewrite[T Object](ctx context.Context, r *Registry, namespace, name string, change func(T)) error {
	ctx, store := storeFor[T](ctx, r, namespace)
	_, err := store.Rewrite(ctx, name, false, func(obj T) error {
		change(obj)
		return nil
	})
	return err
}

// Delete deletes an object with the default options.
func Delete[T Object](ctx context.Context, r *Registry, namespace, name string) error {
	ctx, store := storeFor[T](ctx, r, namespace)
	_, _, err := store.Delete(ctx, name, rest.ValidateAllObjectFunc, &metav1.DeleteOptions{})
	return err
}

// Rewrite changes the stored state of an object with no strategy in between: for subresources that
// set what no client may. An error from change leaves the object as it was.
func (s *Store[T]) Rewrite(ctx context.Context, name string, dryRun bool, change func(T) error) (T, error) {
	out := empty[T]()
	key, err := s.KeyFunc(ctx, name)
	if err != nil {
		return out, err
	}
	err = s.Storage.GuaranteedUpdate(ctx, key, out, false, nil, storage.SimpleUpdate(func(obj runtime.Object) (runtime.Object, error) {
		return obj, change(obj.(T))
	}), dryRun, nil)
	return out, storageerrors.InterpretUpdateError(err, s.DefaultQualifiedResource, name)
}
