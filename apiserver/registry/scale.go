package registry

import (
	"context"
	"fmt"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apiserver/pkg/registry/rest"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/table"
)

var scaleKind = autoscalingv1.SchemeGroupVersion.WithKind("Scale")

// scaleStore serves the scale subresource as a view of its parent.
type scaleStore[T Object] struct {
	table.Convertor[*autoscalingv1.Scale]
	parent  *Store[T]
	version schema.GroupVersion
}

func newScaleStore[T Object](v *Version, parent *Store[T]) scaleStore[T] {
	v.Know(autoscalingv1.AddToScheme)
	return scaleStore[T]{parent: parent, version: v.GroupVersion, Convertor: table.Convertor[*autoscalingv1.Scale]{
		Empty: &autoscalingv1.Scale{},
		Row: func(s *autoscalingv1.Scale) table.Row {
			return table.Row{table.Name(s), table.Number("Desired", s.Spec.Replicas), table.Number("Available", s.Status.Replicas), table.Age(s)}
		},
	}}
}

func (scaleStore[T]) New() runtime.Object { return &autoscalingv1.Scale{} }
func (scaleStore[T]) Destroy()            {}

func (scaleStore[T]) GroupVersionKind(schema.GroupVersion) schema.GroupVersionKind { return scaleKind }

func (s scaleStore[T]) Get(ctx context.Context, name string, options *metav1.GetOptions) (runtime.Object, error) {
	obj, err := s.parent.Get(ctx, name, options)
	if err != nil {
		return nil, err
	}
	return s.view(obj), nil
}

func (s scaleStore[T]) Update(ctx context.Context, name string, update rest.UpdatedObjectInfo, _ rest.ValidateObjectFunc,
	admit rest.ValidateObjectUpdateFunc, _ bool, options *metav1.UpdateOptions) (runtime.Object, bool, error) {
	admitParent := func(ctx context.Context, obj, old runtime.Object) error { return admit(ctx, s.view(obj), s.view(old)) }
	obj, _, err := s.parent.Update(ctx, name, scaleUpdate[T]{update, s}, nil, admitParent, false, options)
	if err != nil {
		return nil, false, err
	}
	return s.view(obj), false, nil
}

func (s scaleStore[T]) view(parent runtime.Object) *autoscalingv1.Scale {
	obj := parent.(T)
	scale := s.parent.kind.Scale(obj)
	view := &autoscalingv1.Scale{
		ObjectMeta: metav1.ObjectMeta{
			Name: obj.GetName(), Namespace: obj.GetNamespace(), UID: obj.GetUID(),
			ResourceVersion: obj.GetResourceVersion(), CreationTimestamp: obj.GetCreationTimestamp(),
		},
		Spec:   autoscalingv1.ScaleSpec{Replicas: *scale.Desired},
		Status: autoscalingv1.ScaleStatus{Replicas: scale.Current},
	}
	// A stored selector has been validated.
	if selector, err := metav1.LabelSelectorAsSelector(scale.Selector); err == nil {
		view.Status.Selector = selector.String()
	}
	return view
}

// scaleUpdate applies a client's change of a Scale to the parent.
type scaleUpdate[T Object] struct {
	rest.UpdatedObjectInfo
	store scaleStore[T]
}

func (u scaleUpdate[T]) UpdatedObject(ctx context.Context, old runtime.Object) (runtime.Object, error) {
	parent := old.DeepCopyObject().(T)
	managers := managedfields.NewScaleHandler(parent.GetManagedFields(), u.store.version, managedfields.ResourcePathMappings{
		u.store.version.String(): fieldpath.MakePathOrDie("spec", "replicas"),
	})
	before := u.store.view(parent)
	var err error
	if before.ManagedFields, err = managers.ToSubresource(); err != nil {
		return nil, err
	}
	updated, err := u.UpdatedObjectInfo.UpdatedObject(ctx, before)
	if err != nil {
		return nil, err
	}
	after, ok := updated.(*autoscalingv1.Scale)
	if !ok {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("expected a Scale, not a %T", updated))
	}
	if errs := check.Object(func(f check.Field) { f.At("spec", "replicas").AtLeast(&after.Spec.Replicas, 0) }); len(errs) > 0 {
		return nil, apierrors.NewInvalid(scaleKind.GroupKind(), parent.GetName(), errs)
	}
	entries, err := managers.ToParent(after.ManagedFields)
	if err != nil {
		return nil, err
	}
	*u.store.parent.kind.Scale(parent).Desired = after.Spec.Replicas
	parent.SetResourceVersion(after.ResourceVersion)
	parent.SetManagedFields(entries)
	return parent, nil
}
