package registry

import (
	"context"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/rest"

	"wherry.dev/wherry/apiserver/check"
)

// An Action is a resource that is posted to and answered, but never stored: a review, a binding, a token.
type Action[T Object] struct {
	// Path is the resource, or "parent/name" for a subresource.
	Path          string
	ClusterScoped bool
	Default       func(T)
	Validate      func(f check.Field, obj T)
	// Do returns the answer. For a subresource, the object bears its parent's name.
	Do func(ctx context.Context, obj T, options *metav1.CreateOptions) (runtime.Object, error)
}

// AddAction serves an action. The scheme must know T, which may be of another group.
func AddAction[T Object](v *Version, action Action[T]) {
	if action.Default != nil {
		v.Scheme.AddTypeDefaultingFunc(empty[T](), func(obj any) { action.Default(obj.(T)) })
	}
	store := actionStore[T]{action: action, kind: v.kindOf(empty[T]())}
	if strings.Contains(action.Path, "/") {
		v.Serve(action.Path, subresourceAction[T]{store})
	} else {
		v.Serve(action.Path, store)
	}
}

type actionStore[T Object] struct {
	action Action[T]
	kind   schema.GroupVersionKind
}

func (actionStore[T]) New() runtime.Object       { return empty[T]() }
func (actionStore[T]) Destroy()                  {}
func (s actionStore[T]) NamespaceScoped() bool   { return !s.action.ClusterScoped }
func (s actionStore[T]) GetSingularName() string { return strings.ToLower(s.kind.Kind) }

func (s actionStore[T]) GroupVersionKind(schema.GroupVersion) schema.GroupVersionKind { return s.kind }

func (s actionStore[T]) Create(ctx context.Context, posted runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	obj := posted.(T)
	if s.action.Validate != nil {
		if errs := check.Object(func(f check.Field) { s.action.Validate(f, obj) }); len(errs) > 0 {
			return nil, apierrors.NewInvalid(s.kind.GroupKind(), obj.GetName(), errs)
		}
	}
	if admit != nil {
		if err := admit(ctx, obj.DeepCopyObject()); err != nil {
			return nil, err
		}
	}
	return s.action.Do(ctx, obj, options)
}

type subresourceAction[T Object] struct{ actionStore[T] }

func (s subresourceAction[T]) Create(ctx context.Context, parent string, posted runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	obj := posted.(T)
	if obj.GetName() == "" {
		obj.SetName(parent)
	}
	if obj.GetName() != parent {
		return nil, apierrors.NewBadRequest("the name in the URL does not match the name in the " + s.kind.Kind)
	}
	return s.actionStore.Create(ctx, obj, admit, options)
}
