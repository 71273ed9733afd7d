// Package namespace gives each namespace its standard contents, and empties one that is being deleted.
package namespace

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

// recheck covers the kinds that cannot be watched. Any other object's going wakes the controller.
const recheck = time.Minute

var podKind = schema.GroupKind{Kind: "Pod"}

// AddDeletion adds the controller that empties and then releases terminating namespaces.
func AddDeletion(m *control.Manager) {
	namespaces := m.Cache[*corev1.Namespace]()
	c := control.For(m, "namespace", namespaces, (&deleter{m}).reconcile)
	m.Kinds.OnRecovery(func() { control.EnqueueAll(c, namespaces.All()) })
	m.OnAnyChange(func(_ schema.GroupKind, old, now client.Object) {
		if now != nil || old.GetNamespace() == "" {
			return
		}
		if ns := namespaces.Get("", old.GetNamespace()); ns != nil && ns.DeletionTimestamp != nil {
			c.EnqueueAfter(control.KeyOf(ns), 50*time.Millisecond) // A pass is dear, and objects go in bursts.
		}
	})
}

type deleter struct{ m *control.Manager }

// leftovers is what a pass could not remove.
type leftovers struct {
	mu                    sync.Mutex
	resources, finalizers map[string]int
}

func (d *deleter) reconcile(ctx context.Context, ns *corev1.Namespace) (time.Duration, error) {
	if ns.DeletionTimestamp == nil || !slices.Contains(ns.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return 0, nil
	}
	// A stale view must never empty a newer namespace of the same name.
	var live corev1.Namespace
	if err := d.m.Live.Get(ctx, control.KeyOf(ns), &live); err != nil || live.UID != ns.UID {
		return 0, client.IgnoreNotFound(err)
	}
	discoveryErr := errors.Join(d.m.Kinds.Refresh(), d.m.CheckDefinitions(ctx))
	left := &leftovers{resources: map[string]int{}, finalizers: map[string]int{}}
	deleteErr := d.empty(ctx, ns.Name, left)
	if discoveryErr == nil && deleteErr == nil && len(left.resources) == 0 {
		live.Spec.Finalizers = slices.DeleteFunc(live.Spec.Finalizers, func(f corev1.FinalizerName) bool { return f == corev1.FinalizerKubernetes })
		return 0, client.IgnoreNotFound(d.m.Live.SubResource("finalize").Update(ctx, &live))
	}
	return control.Spread(recheck), errors.Join(discoveryErr, deleteErr, d.m.ChangeStatus(ctx, ns, func(ns *corev1.Namespace) {
		report(ns, discoveryErr, deleteErr, left, d.m.Clock.Now())
	}))
}

// empty removes pods before all else, so that none runs on without its NetworkPolicy or its Secrets.
func (d *deleter) empty(ctx context.Context, namespace string, left *leftovers) error {
	pods, ok := d.m.Kinds.Get(podKind)
	if !ok {
		return errors.New("discovery does not list pods")
	}
	if err := d.deleteAll(ctx, pods, namespace, left); err != nil || len(left.resources) > 0 {
		return err
	}
	// Pods are looked at again, in case one was admitted just as the namespace closed.
	kinds := slices.DeleteFunc(d.m.Kinds.All(), func(k control.Kind) bool { return !k.Namespaced || !k.Stored() })
	return control.Each(kinds, func(kind control.Kind) error { return d.deleteAll(ctx, kind, namespace, left) })
}

func (d *deleter) deleteAll(ctx context.Context, kind control.Kind, namespace string, left *leftovers) error {
	api, name := d.m.Metadata.Resource(kind.Resource).Namespace(namespace), kind.Resource.GroupResource().String()
	options := metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	list, err := api.List(ctx, metav1.ListOptions{})
	if err == nil && slices.ContainsFunc(list.Items, func(obj metav1.PartialObjectMetadata) bool { return obj.DeletionTimestamp == nil }) {
		if slices.Contains(kind.Verbs, "deletecollection") {
			err = api.DeleteCollection(ctx, options, metav1.ListOptions{})
		} else {
			err = control.Each(list.Items, func(obj metav1.PartialObjectMetadata) error {
				return client.IgnoreNotFound(api.Delete(ctx, obj.Name, options))
			})
		}
		if err == nil {
			list, err = api.List(ctx, metav1.ListOptions{})
		}
	}
	if err != nil {
		return fmt.Errorf("deleting %s: %w", name, err)
	}
	left.mu.Lock()
	defer left.mu.Unlock()
	for _, obj := range list.Items {
		left.resources[name]++
		for _, finalizer := range obj.Finalizers {
			left.finalizers[finalizer]++
		}
	}
	return nil
}

// report says in the conditions what holds the namespace up.
func report(ns *corev1.Namespace, discoveryErr, deleteErr error, left *leftovers, now time.Time) {
	set := func(kind corev1.NamespaceConditionType, trouble, reason, fineReason string) {
		c := corev1.NamespaceCondition{Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: trouble, LastTransitionTime: metav1.NewTime(now)}
		if trouble == "" {
			c.Status, c.Reason = corev1.ConditionFalse, fineReason
		}
		i := slices.IndexFunc(ns.Status.Conditions, func(old corev1.NamespaceCondition) bool { return old.Type == kind })
		if i < 0 {
			ns.Status.Conditions = append(ns.Status.Conditions, c)
			return
		}
		old := &ns.Status.Conditions[i]
		if old.Status != c.Status {
			*old = c
		} else if kind != corev1.NamespaceDeletionContentFailure { // Which error comes first varies, and a change wakes us.
			old.Message = c.Message
		}
	}
	text := func(err error) string {
		if err == nil {
			return ""
		}
		return err.Error()
	}
	tally := func(heading, format string, counts map[string]int) string {
		var parts []string
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			parts = append(parts, fmt.Sprintf(format, name, counts[name]))
		}
		if len(parts) == 0 {
			return ""
		}
		return heading + strings.Join(parts, ", ")
	}
	set(corev1.NamespaceDeletionDiscoveryFailure, text(discoveryErr), "DiscoveryFailed", "ResourcesDiscovered")
	set(corev1.NamespaceDeletionContentFailure, text(deleteErr), "ContentDeletionFailed", "ContentDeleted")
	set(corev1.NamespaceContentRemaining, tally("Some resources are remaining: ", "%s has %d resource instances", left.resources), "SomeResourcesRemain", "ContentRemoved")
	set(corev1.NamespaceFinalizersRemaining, tally("Some content has finalizers remaining: ", "%s in %d resource instances", left.finalizers), "SomeFinalizersRemain", "ContentHasNoFinalizers")
}
