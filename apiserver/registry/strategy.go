package registry

import (
	"context"
	"reflect"

	"k8s.io/apimachinery/pkg/api/equality"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage/names"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"wherry.dev/wherry/apiserver/check"
)

// strategy is how the apiserver library asks a Kind what to do on creation and update.
type strategy[T Object] struct {
	runtime.ObjectTyper
	names.NameGenerator
	kind    Kind[T]
	version schema.GroupVersion
}

func newStrategy[T Object](v *Version, kind Kind[T]) strategy[T] {
	if kind.Name == nil {
		kind.Name = apivalidation.NameIsDNSSubdomain
	}
	return strategy[T]{ObjectTyper: v.Scheme, NameGenerator: names.SimpleNameGenerator, kind: kind, version: v.GroupVersion}
}

func (s strategy[T]) NamespaceScoped() bool                         { return !s.kind.ClusterScoped }
func (s strategy[T]) AllowCreateOnUpdate(context.Context) bool      { return s.kind.CreateOnUpdate }
func (s strategy[T]) AllowUnconditionalUpdate(context.Context) bool { return !s.kind.ConditionalUpdate }
func (strategy[T]) Canonicalize(runtime.Object)                     {}

func (s strategy[T]) PrepareForCreate(ctx context.Context, obj runtime.Object) {
	if status := statusOf(obj); status.IsValid() && !s.kind.StatusOnCreate {
		status.SetZero()
	}
	if s.kind.Generation {
		obj.(T).SetGeneration(1)
	}
	if s.kind.PrepareCreate != nil {
		s.kind.PrepareCreate(ctx, obj.(T))
	}
}

func (s strategy[T]) PrepareForUpdate(_ context.Context, obj, old runtime.Object) {
	if status := statusOf(obj); status.IsValid() {
		status.Set(statusOf(old))
	}
	if s.kind.PrepareUpdate != nil {
		s.kind.PrepareUpdate(obj.(T), old.(T))
	}
	s.finishUpdate(obj.(T), old.(T))
}

func (s strategy[T]) finishUpdate(obj, old T) {
	// Field management leaves apiVersion and kind set on one or the other, which would pass for a change.
	clearKind(obj)
	clearKind(old)
	if s.kind.Generation && intentChanged(obj, old) {
		obj.SetGeneration(old.GetGeneration() + 1)
	}
}

func (s strategy[T]) Validate(_ context.Context, obj runtime.Object) field.ErrorList {
	return check.Object(func(f check.Field) {
		f.Add(apivalidation.ValidateObjectMetaAccessor(obj.(T), s.NamespaceScoped(), s.kind.Name, field.NewPath("metadata"))...)
		s.validate(f, obj.(T))
		if s.kind.ValidateCreate != nil {
			s.kind.ValidateCreate(f, obj.(T))
		}
	})
}

func (s strategy[T]) validate(f check.Field, obj T) {
	f.At("metadata", "finalizers").All(obj.GetFinalizers(), check.Finalizer)
	if s.kind.Validate != nil {
		s.kind.Validate(f, obj)
	}
}

// ValidateUpdate leaves metadata to the library, which checks it for every update.
func (s strategy[T]) ValidateUpdate(_ context.Context, obj, old runtime.Object) field.ErrorList {
	return check.Object(func(f check.Field) {
		s.validate(f, obj.(T))
		if s.kind.ValidateUpdate != nil {
			s.kind.ValidateUpdate(f, obj.(T), old.(T))
		}
	})
}

func (s strategy[T]) WarningsOnCreate(_ context.Context, obj runtime.Object) []string {
	if s.kind.Warn == nil {
		return nil
	}
	return s.kind.Warn(obj.(T))
}

func (s strategy[T]) WarningsOnUpdate(ctx context.Context, obj, old runtime.Object) []string {
	if s.kind.Warn == nil || !intentChanged(obj, old) {
		return nil
	}
	return s.kind.Warn(obj.(T))
}

func (s strategy[T]) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	if !statusOf(empty[T]()).IsValid() {
		return nil
	}
	return s.ignoring("status")
}

func (s strategy[T]) ignoring(name string) map[fieldpath.APIVersion]*fieldpath.Set {
	return map[fieldpath.APIVersion]*fieldpath.Set{
		fieldpath.APIVersion(s.version.String()): fieldpath.NewSet(fieldpath.MakePathOrDie(name)),
	}
}

func (s strategy[T]) DefaultGarbageCollectionPolicy(context.Context) rest.GarbageCollectionPolicy {
	if s.kind.OrphanByDefault {
		return rest.OrphanDependents
	}
	return rest.DeleteDependents
}

type gracefulStrategy[T Object] struct{ strategy[T] }

func (s gracefulStrategy[T]) CheckGracefulDelete(_ context.Context, obj runtime.Object, options *metav1.DeleteOptions) bool {
	if options == nil {
		return false
	}
	options.GracePeriodSeconds = new(s.kind.GracePeriod(obj.(T), options.GracePeriodSeconds))
	return true
}

// statusOf returns the Status field of obj, which is not valid if there is none.
func statusOf(obj runtime.Object) reflect.Value {
	return reflect.ValueOf(obj).Elem().FieldByName("Status")
}

// intentChanged reports whether two objects of a kind differ outside metadata and status.
func intentChanged(obj, old runtime.Object) bool {
	before := reflect.ValueOf(old).Elem()
	for field, value := range reflect.ValueOf(obj).Elem().Fields() {
		if field.Anonymous || field.Name == "Status" {
			continue
		}
		if !equality.Semantic.DeepEqual(value.Interface(), before.FieldByIndex(field.Index).Interface()) {
			return true
		}
	}
	return false
}
