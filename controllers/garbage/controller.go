// Package garbage deletes objects whose owners are gone, and carries out foreground and orphaning deletions.
//
// It keeps no graph: the shared cache indexes every kind by owner. The cache is only ever believed when it
// says that something should stay. All that leads to a deletion is confirmed with the server.
package garbage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/transient"
)

const (
	workers = 8
	// recheck is for owners whose end no watch would tell us of.
	recheck = time.Minute
	// remembered is how many dead owners are kept in mind, to spare their dependents a request each.
	remembered = 512
	// witnessLull outlasts the wait between retries, so a deletion is not forgotten while a dependent is still being tried.
	witnessLull = 5 * time.Minute
)

type key struct {
	Kind schema.GroupKind
	control.Key
}

// A departed owner is known by more than its UID, which a reference may have copied from some other object.
type departed struct {
	kind schema.GroupKind
	name string
	uid  types.UID
}

type collector struct {
	m *control.Manager
	c *control.Controller[key]
	// confirmed returns the owners that the server said are gone, and witnessed those whose deletion we saw.
	confirmed, witnessed func() *lru.Cache
}

// Add adds the controller.
func Add(m *control.Manager) {
	owners := func() *lru.Cache { return lru.New(remembered) }
	g := &collector{m: m, confirmed: transient.Func(recheck, owners), witnessed: transient.Func(witnessLull, owners)}
	g.c = control.New(m, "garbage-collector", workers, g.reconcile)
	m.OnAnyChange(g.notice)
}

func (g *collector) enqueue(kind schema.GroupKind, obj client.Object) {
	g.c.Enqueue(key{kind, control.KeyOf(obj)})
}

func (g *collector) notice(kind schema.GroupKind, old, now client.Object) {
	ownersChanged := old == nil || now == nil || !equality.Semantic.DeepEqual(old.GetOwnerReferences(), now.GetOwnerReferences())
	if now == nil {
		g.m.Dependents(old.GetUID(), func(dependentKind schema.GroupKind, dependent client.Object) {
			g.witnessed().Add(departed{kind, old.GetName(), old.GetUID()}, nil)
			g.enqueue(dependentKind, dependent)
		})
	} else if (ownersChanged && len(now.GetOwnerReferences()) > 0) || awaits(now, metav1.FinalizerOrphanDependents) || isWaiting(now) {
		g.enqueue(kind, now)
	}
	if now != nil && isWaiting(now) && (old == nil || !isWaiting(old)) {
		g.m.Dependents(now.GetUID(), g.enqueue)
	}
	if old != nil && (ownersChanged || (now != nil && isWaiting(now))) {
		for _, ref := range old.GetOwnerReferences() {
			if owner := g.cachedOwner(old, ref); owner != nil && isWaiting(owner) {
				g.enqueue(kindOf(ref), owner)
			}
		}
	}
}

func (g *collector) reconcile(ctx context.Context, k key) (time.Duration, error) {
	obj := g.m.Cached(k.Kind, k.Namespace, k.Name)
	if obj == nil {
		return 0, nil
	}
	kind, known := g.m.Kinds.Get(k.Kind)
	switch {
	case !known: // Discovery has not answered yet.
		return time.Second, nil
	case awaits(obj, metav1.FinalizerOrphanDependents):
		return 0, g.orphan(ctx, kind, obj)
	case isWaiting(obj):
		return g.finishForeground(ctx, kind, obj)
	case obj.GetDeletionTimestamp() != nil:
		return 0, nil
	}
	return g.collect(ctx, kind, obj)
}

// collect deletes an object that no owner wants. One that some owner does want only forgets the others.
func (g *collector) collect(ctx context.Context, kind control.Kind, obj client.Object) (recheckIn time.Duration, err error) {
	var kept []metav1.OwnerReference
	policy := metav1.DeletePropagationBackground
	for _, ref := range obj.GetOwnerReferences() {
		state, err := g.ownerState(ctx, obj, ref)
		switch {
		case err != nil:
			return 0, fmt.Errorf("looking up the owner %s %s: %w", ref.Kind, ref.Name, err)
		case state == unwatched:
			kept, recheckIn = append(kept, ref), control.Spread(recheck)
		case state == present:
			kept = append(kept, ref)
		case state == waiting:
			g.m.Dependents(obj.GetUID(), func(schema.GroupKind, client.Object) { policy = metav1.DeletePropagationForeground })
		}
	}
	switch {
	case len(kept) == len(obj.GetOwnerReferences()):
		return recheckIn, nil
	case len(kept) > 0:
		return recheckIn, g.patch(ctx, kind, obj, "ownerReferences", kept)
	case slices.Contains(obj.GetFinalizers(), metav1.FinalizerOrphanDependents):
		policy = metav1.DeletePropagationOrphan
	case slices.Contains(obj.GetFinalizers(), metav1.FinalizerDeleteDependents):
		policy = metav1.DeletePropagationForeground
	}
	// The version guards an object that was orphaned or adopted since the cache saw it.
	return 0, client.IgnoreNotFound(g.m.Metadata.Resource(kind.Resource).Namespace(obj.GetNamespace()).Delete(ctx, obj.GetName(), metav1.DeleteOptions{
		PropagationPolicy: &policy, Preconditions: &metav1.Preconditions{UID: new(obj.GetUID()), ResourceVersion: new(obj.GetResourceVersion())},
	}))
}

type ownerState int

const (
	present ownerState = iota
	// unwatched is an owner that exists, or might, but not in the cache.
	unwatched
	// waiting is an owner that will go once its dependents have.
	waiting
	gone
)

func (g *collector) ownerState(ctx context.Context, dependent client.Object, ref metav1.OwnerReference) (ownerState, error) {
	if owner := g.cachedOwner(dependent, ref); owner != nil && !isWaiting(owner) {
		return present, nil
	}
	// A definition takes its objects with it, and may be gone itself before we can ask about them.
	unserved := unwatched
	if _, saw := g.witnessed().Get(departed{kindOf(ref), ref.Name, ref.UID}); saw {
		unserved = gone
	}
	kind, served := g.m.Kinds.Get(kindOf(ref))
	if !served {
		return unserved, nil
	}
	namespace := dependent.GetNamespace()
	if !kind.Namespaced {
		namespace = ""
	} else if namespace == "" { // The reference does not say where to look.
		return present, nil
	}
	identity := [...]string{string(ref.UID), ref.APIVersion, ref.Kind, namespace, ref.Name}
	if _, isGone := g.confirmed().Get(identity); isGone {
		return gone, nil
	}
	owner, err := g.m.Metadata.Resource(kind.Resource).Namespace(namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && !namesObject(err, ref.Name):
		return unserved, nil
	case apierrors.IsNotFound(err) || (err == nil && owner.UID != ref.UID):
		g.confirmed().Add(identity, nil)
		return gone, nil
	case err == nil && isWaiting(owner):
		return waiting, nil
	}
	return unwatched, err
}

// namesObject tells "no such object" from "no such path", which share a status code.
func namesObject(err error, name string) bool {
	var status apierrors.APIStatus
	return errors.As(err, &status) && !apierrors.IsUnexpectedServerError(err) && status.Status().Details != nil && status.Status().Details.Name == name
}

func (g *collector) cachedOwner(dependent client.Object, ref metav1.OwnerReference) client.Object {
	for _, namespace := range []string{dependent.GetNamespace(), ""} {
		if owner := g.m.Cached(kindOf(ref), namespace, ref.Name); owner != nil && owner.GetUID() == ref.UID {
			return owner
		}
	}
	return nil
}

// patch sets one field of an object's metadata, unless the object has changed.
func (g *collector) patch(ctx context.Context, kind control.Kind, obj client.Object, field string, value any) error {
	body, err := json.Marshal(map[string]any{"metadata": map[string]any{"resourceVersion": obj.GetResourceVersion(), field: value}})
	if err == nil {
		_, err = g.m.Metadata.Resource(kind.Resource).Namespace(obj.GetNamespace()).Patch(ctx, obj.GetName(), types.MergePatchType, body, metav1.PatchOptions{})
	}
	return client.IgnoreNotFound(err)
}

func kindOf(ref metav1.OwnerReference) schema.GroupKind {
	return schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind()
}

func awaits(obj client.Object, finalizer string) bool {
	return obj.GetDeletionTimestamp() != nil && slices.Contains(obj.GetFinalizers(), finalizer)
}

func isWaiting(obj client.Object) bool { return awaits(obj, metav1.FinalizerDeleteDependents) }
