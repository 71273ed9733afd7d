package registry

import (
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
)

// A View serves the stored kind T in another group or version, as V.
type View[V, T Object] struct {
	ToStored   func(V) (T, error)
	FromStored func(T) (V, error)
	// FieldLabels maps the view's field selectors to those of the stored kind, where they differ.
	FieldLabels map[string]string
}

// AddView serves a stored kind, with its status, as a resource of v.
func AddView[V, T Object](v *Version, stored *Store[T], view View[V, T]) {
	gvk := v.kindOf(empty[V]())
	listKind := gvk.GroupVersion().WithKind(gvk.Kind + "List")
	viewList, err := v.Scheme.New(listKind)
	if err != nil {
		v.note(err)
		return
	}
	v.Scheme.AddKnownTypeWithName(gvk.GroupKind().WithVersion(runtime.APIVersionInternal), stored.New())
	v.Scheme.AddKnownTypeWithName(listKind.GroupKind().WithVersion(runtime.APIVersionInternal), stored.NewList())
	addConversion(v.Registry, viewList, stored.NewList(), view.ToStored)
	addConversion(v.Registry, stored.NewList(), viewList, view.FromStored)
	v.note(v.Scheme.AddFieldLabelConversionFunc(gvk, func(label, value string) (string, string, error) {
		if renamed, ok := view.FieldLabels[label]; ok {
			label = renamed
		}
		return stored.kind.checkFieldLabel(label, value)
	}))

	v.resources[stored.kind.Resource] = stored
	strategy := newStrategy(v, stored.kind)
	for name, part := range stored.kind.parts() {
		v.resources[stored.kind.Resource+"/"+name] = newPartStore(stored, strategy, part)
	}
}

// addConversion teaches the scheme one direction of a view, for objects and for lists.
func addConversion[From, To Object](r *Registry, fromList, toList runtime.Object, convert func(From) (To, error)) {
	r.note(r.Scheme.AddConversionFunc(empty[From](), empty[To](), func(in, out any, _ conversion.Scope) error {
		converted, err := convert(in.(From))
		if err == nil {
			overwrite(out.(To), converted)
		}
		return err
	}))
	r.note(r.Scheme.AddConversionFunc(fromList, toList, func(in, out any, _ conversion.Scope) error {
		items := []runtime.Object{}
		if err := meta.EachListItem(in.(runtime.Object), func(item runtime.Object) error {
			converted, err := convert(item.(From))
			items = append(items, converted)
			return err
		}); err != nil {
			return err
		}
		from, to := in.(metav1.ListInterface), out.(metav1.ListInterface)
		to.SetResourceVersion(from.GetResourceVersion())
		to.SetContinue(from.GetContinue())
		to.SetRemainingItemCount(from.GetRemainingItemCount())
		return meta.SetList(out.(runtime.Object), items)
	}))
}
