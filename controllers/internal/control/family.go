package control

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// A Family ties owners to the children that they select: ReplicaSets to pods, for one.
type Family[O, C Object] struct {
	// Patience, if set, says how long an owner may wait to hear that a child changed in no more than its status.
	Patience func(owner O, was C) time.Duration
	// Fits, if set, is what an owner asks of a child besides its labels.
	Fits func(owner O, child C) bool

	owners   Store[O]
	children Store[C]
	orphans  func(namespace string) []C
	selector func(O) *metav1.LabelSelector
}

// NewFamily wakes a controller of owners when one of their children changes, or an orphan that they select.
func NewFamily[O, C Object](c *Controller[Key], owners Store[O], children Store[C], selector func(O) *metav1.LabelSelector) *Family[O, C] {
	f := &Family[O, C]{owners: owners, children: children, selector: selector}
	selecting := owners.Selecting(selector)
	var none C
	children.OnChange(func(old, now C) {
		for _, child := range []C{old, now} {
			if key, owned := ownerOf(child, owners); owned {
				c.EnqueueAfter(key, f.patience(key, old, now))
			}
		}
		if now == none || metav1.GetControllerOfNoCopy(now) != nil {
			return
		}
		if old != none && metav1.GetControllerOfNoCopy(old) == nil && labels.Equals(old.GetLabels(), now.GetLabels()) {
			return
		}
		EnqueueAll(c, selecting(now))
	})
	f.orphans = children.Index("orphans", func(child C) []string {
		if metav1.GetControllerOfNoCopy(child) != nil {
			return nil
		}
		return []string{child.GetNamespace()}
	})
	return f
}

func (f *Family[O, C]) selects(owner O) func(C) bool {
	matches := Matching[C](f.selector(owner))
	return func(child C) bool { return matches(child) && (f.Fits == nil || f.Fits(owner, child)) }
}

func (f *Family[O, C]) patience(key Key, old, now C) time.Duration {
	var noOwner O
	var none C
	owner := f.owners.Get(key.Namespace, key.Name)
	if f.Patience == nil || owner == noOwner || old == none || now == none || now.GetDeletionTimestamp() != nil ||
		!labels.Equals(old.GetLabels(), now.GetLabels()) || !metav1.IsControlledBy(old, owner) || !metav1.IsControlledBy(now, owner) {
		return 0
	}
	return f.Patience(owner, old)
}

// WakeOwner wakes a controller of owners when an object that one of them controls changes.
func WakeOwner[O, C Object](c *Controller[Key], owners Store[O], children Store[C]) {
	children.OnEither(func(child C) {
		if key, owned := ownerOf(child, owners); owned {
			c.Enqueue(key)
		}
	})
}

func ownerOf[O, C Object](child C, owners Store[O]) (Key, bool) {
	var none C
	if child != none {
		if ref := metav1.GetControllerOfNoCopy(child); ref != nil && ref.Kind == owners.kind.Kind {
			return Key{Namespace: child.GetNamespace(), Name: ref.Name}, true
		}
	}
	return Key{}, false
}

// Claim adopts the orphans that an owner selects, releases the children that it no longer does, and
// returns the children that it then has.
func (f *Family[O, C]) Claim(ctx context.Context, owner O) ([]C, error) {
	m, selected := f.owners.m, f.selects(owner)
	if owner.GetDeletionTimestamp() != nil {
		return f.Children(owner), nil
	}
	strays := slices.DeleteFunc(f.children.ControlledBy(owner), selected)
	if err := Each(strays, func(child C) error {
		return client.IgnoreNotFound(m.Change(ctx, child, func(child C) { Disown(child, owner) }))
	}); err != nil {
		return nil, fmt.Errorf("releasing a %s: %w", f.children.kind.Kind, err)
	}
	orphans := slices.DeleteFunc(f.orphans(owner.GetNamespace()), func(child C) bool {
		return child.GetDeletionTimestamp() != nil || !selected(child)
	})
	if len(orphans) > 0 {
		if err := f.adopt(ctx, owner, orphans); err != nil {
			return nil, fmt.Errorf("adopting a %s: %w", f.children.kind.Kind, err)
		}
	}
	return f.Children(owner), nil
}

// Children returns what an owner controls and selects.
func (f *Family[O, C]) Children(owner O) []C {
	selected := f.selects(owner)
	return slices.DeleteFunc(f.children.ControlledBy(owner), func(child C) bool { return !selected(child) })
}

func (f *Family[O, C]) adopt(ctx context.Context, owner O, orphans []C) error {
	// An owner that was just deleted with --cascade=orphan must not take its children back.
	m, live := f.owners.m, metadataOf(f.owners.kind)
	if err := m.Live.Get(ctx, KeyOf(owner), live); err != nil {
		return err
	}
	if live.UID != owner.GetUID() || live.DeletionTimestamp != nil {
		return apierrors.NewNotFound(schema.GroupResource{Group: f.owners.kind.Group, Resource: f.owners.kind.Kind}, owner.GetName())
	}
	return Each(orphans, func(child C) error {
		return client.IgnoreNotFound(m.Change(ctx, child, func(child C) {
			Disown(child, owner)
			child.SetOwnerReferences(append(child.GetOwnerReferences(), *metav1.NewControllerRef(owner, f.owners.kind)))
		}))
	})
}

// Disown removes an owner from an object.
func Disown(obj, owner metav1.Object) {
	obj.SetOwnerReferences(slices.DeleteFunc(obj.GetOwnerReferences(), func(ref metav1.OwnerReference) bool { return ref.UID == owner.GetUID() }))
}

// Selector parses a selector. One that is missing or malformed selects nothing.
func Selector(selector *metav1.LabelSelector) labels.Selector {
	// Most only list labels. Those need no check, since no object has a malformed one.
	if selector != nil && len(selector.MatchExpressions) == 0 {
		return labels.SelectorFromValidatedSet(selector.MatchLabels)
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

// Matching returns a test for the objects that a selector selects.
func Matching[T Object](selector *metav1.LabelSelector) func(T) bool {
	parsed := Selector(selector)
	return func(obj T) bool { return parsed.Matches(labels.Set(obj.GetLabels())) }
}

// OldestFirst orders objects by age, and those of one second by name.
func OldestFirst[T Object](a, b T) int {
	return cmp.Or(a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time), ByName(a, b))
}

// ByName orders objects by namespace and name.
func ByName[T Object](a, b T) int {
	return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
}
