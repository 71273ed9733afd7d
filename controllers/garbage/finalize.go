package garbage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

// orphan frees an owner's dependents and then lets it go. A dependent that we missed would be collected,
// so every known kind must answer.
func (g *collector) orphan(ctx context.Context, kind control.Kind, owner client.Object) error {
	if err := g.m.CheckDefinitions(ctx); err != nil {
		return errors.Join(err, g.m.Kinds.Refresh())
	}
	if err := g.liveDependents(ctx, owner, func(kind control.Kind, dependent client.Object) error {
		control.Disown(dependent, owner)
		return g.patch(ctx, kind, dependent, "ownerReferences", dependent.GetOwnerReferences())
	}); err != nil {
		return fmt.Errorf("orphaning dependents: %w", err)
	}
	return g.release(ctx, kind, owner, metav1.FinalizerOrphanDependents)
}

// finishForeground lets an owner go once no dependent blocks it.
func (g *collector) finishForeground(ctx context.Context, kind control.Kind, owner client.Object) (time.Duration, error) {
	var blocked atomic.Bool
	check := func(dependent client.Object) {
		if blocks(dependent, owner) && !g.waitsFor(dependent, owner.GetUID(), sets.New[types.UID]()) {
			blocked.Store(true)
		}
	}
	g.m.Dependents(owner.GetUID(), func(_ schema.GroupKind, dependent client.Object) { check(dependent) })
	if blocked.Load() {
		return 0, nil
	}
	// A kind that does not answer must not hold up every deletion. Its objects are still collected later.
	if err := g.liveDependents(ctx, owner, func(_ control.Kind, dependent client.Object) error {
		check(dependent)
		return nil
	}); err != nil {
		klog.FromContext(ctx).Info("Cannot list all dependents", "reason", err)
	}
	if blocked.Load() {
		return control.Spread(recheck), nil
	}
	return 0, g.release(ctx, kind, owner, metav1.FinalizerDeleteDependents)
}

func blocks(dependent, owner client.Object) bool {
	return (owner.GetNamespace() == "" || owner.GetNamespace() == dependent.GetNamespace()) &&
		slices.ContainsFunc(dependent.GetOwnerReferences(), func(ref metav1.OwnerReference) bool {
			return ref.UID == owner.GetUID() && ptr.Deref(ref.BlockOwnerDeletion, false)
		})
}

// waitsFor reports whether an object cannot go before another does, as happens in a ring of owners.
func (g *collector) waitsFor(obj client.Object, other types.UID, visited sets.Set[types.UID]) (found bool) {
	if !isWaiting(obj) || visited.Has(obj.GetUID()) {
		return false
	}
	visited.Insert(obj.GetUID())
	g.m.Dependents(obj.GetUID(), func(_ schema.GroupKind, dependent client.Object) {
		found = found || (blocks(dependent, obj) && (dependent.GetUID() == other || g.waitsFor(dependent, other, visited)))
	})
	return found
}

// liveDependents asks the server, since the cache of one kind can lag behind that of another.
func (g *collector) liveDependents(ctx context.Context, owner client.Object, each func(control.Kind, client.Object) error) error {
	kinds := slices.DeleteFunc(g.m.Kinds.All(), func(k control.Kind) bool {
		return !k.Stored() || k.IsEvent() || (owner.GetNamespace() != "" && !k.Namespaced)
	})
	return control.Each(kinds, func(kind control.Kind) error {
		list, err := g.m.Metadata.Resource(kind.Resource).Namespace(owner.GetNamespace()).List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("listing %s: %w", kind.Resource.GroupResource(), err)
		}
		dependents := slices.DeleteFunc(list.Items, func(obj metav1.PartialObjectMetadata) bool {
			return !slices.ContainsFunc(obj.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == owner.GetUID() })
		})
		return control.Each(dependents, func(obj metav1.PartialObjectMetadata) error { return each(kind, &obj) })
	})
}

func (g *collector) release(ctx context.Context, kind control.Kind, obj client.Object, finalizer string) error {
	return g.patch(ctx, kind, obj, "finalizers", slices.DeleteFunc(slices.Clone(obj.GetFinalizers()), func(f string) bool { return f == finalizer }))
}
