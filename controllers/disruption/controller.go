// Package disruption keeps the status of PodDisruptionBudgets, from which the eviction API draws.
package disruption

import (
	"context"
	"errors"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/scale"
)

// evictionTimeout is how long a pod counts as evicted without being seen to go.
const evictionTimeout = 2 * time.Minute

type budget = policyv1.PodDisruptionBudget

type reconciler struct {
	m        *control.Manager
	events   record.EventRecorder
	selected func(namespace string, selector labels.Selector) []*corev1.Pod
}

// Add adds the controller.
func Add(m *control.Manager) {
	store, budgets := m.Cache[*corev1.Pod](), m.Cache[*budget]()
	r := &reconciler{m, m.Recorder("disruption-controller"), store.BySelector()}
	c := control.For(m, "disruption", budgets, r.reconcile)
	selecting := budgets.Selecting(func(b *budget) *metav1.LabelSelector { return b.Spec.Selector })
	wakeFor := func(pod *corev1.Pod) { control.EnqueueAll(c, selecting(pod)) }
	store.OnEither(wakeFor)
	// A workload can be resized without any pod changing, as when a quota refuses the new ones.
	m.OnAnyChange(func(_ schema.GroupKind, old, now client.Object) {
		before, _ := scaleOf(old)
		if after, selector := scaleOf(now); before != nil && after != nil && *before != *after && deploymentOf(now) == nil {
			for _, pod := range r.selected(now.GetNamespace(), control.Selector(selector)) {
				wakeFor(pod)
			}
		}
	})
}

func (r *reconciler) reconcile(ctx context.Context, b *budget) (recheckIn time.Duration, _ error) {
	selected := r.selected(b.Namespace, control.Selector(b.Spec.Selector))
	expected, countErr := r.expected(ctx, b, selected)
	if countErr != nil {
		r.events.Eventf(b, corev1.EventTypeWarning, "CalculateExpectedPodCountFailed", "Failed to calculate the number of expected pods: %v", countErr)
	}
	// An eviction that was granted since we looked changes the budget, and so makes this write fail.
	err := r.m.ChangeStatus(ctx, b, func(b *budget) { recheckIn = report(b, selected, expected, countErr, r.m.Clock.Now()) })
	return recheckIn, errors.Join(countErr, err)
}

// expected returns how many pods there should be. Only a plain minAvailable can do without asking their controllers.
func (r *reconciler) expected(ctx context.Context, b *budget, selected []*corev1.Pod) (total int32, _ error) {
	if b.Spec.MaxUnavailable == nil && (b.Spec.MinAvailable == nil || b.Spec.MinAvailable.StrVal == "") {
		return int32(len(selected)), nil
	}
	counted := map[types.UID]bool{}
	for _, pod := range selected {
		ref := metav1.GetControllerOfNoCopy(pod)
		if ref == nil {
			continue
		}
		owner := r.cached(b.Namespace, ref)
		if above := deploymentOf(owner); above != nil {
			ref, owner = above, r.cached(b.Namespace, above)
		}
		if !counted[ref.UID] {
			n, err := r.sizeOf(ctx, b.Namespace, ref, owner)
			if err != nil {
				return 0, fmt.Errorf("reading the size of %s %s: %w", ref.Kind, ref.Name, err)
			}
			counted[ref.UID], total = true, total+n
		}
	}
	return total, nil
}

func (r *reconciler) cached(namespace string, ref *metav1.OwnerReference) client.Object {
	return r.m.Cached(schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind(), namespace, ref.Name)
}

// deploymentOf returns the Deployment of a ReplicaSet that has one. Its size counts in place of the ReplicaSet's.
func deploymentOf(obj client.Object) *metav1.OwnerReference {
	if rs, ok := obj.(*appsv1.ReplicaSet); ok {
		if above := metav1.GetControllerOfNoCopy(rs); above != nil && above.Kind == "Deployment" {
			return above
		}
	}
	return nil
}

// scaleOf returns nothing unless the object is a built-in workload that has replicas.
func scaleOf(obj client.Object) (replicas *int32, selector *metav1.LabelSelector) {
	switch w := obj.(type) {
	case *appsv1.Deployment:
		return w.Spec.Replicas, w.Spec.Selector
	case *appsv1.ReplicaSet:
		return w.Spec.Replicas, w.Spec.Selector
	case *appsv1.StatefulSet:
		return w.Spec.Replicas, w.Spec.Selector
	}
	return nil, nil
}

func (r *reconciler) sizeOf(ctx context.Context, namespace string, ref *metav1.OwnerReference, cached client.Object) (int32, error) {
	if replicas, _ := scaleOf(cached); replicas != nil {
		return *replicas, nil
	}
	s, err := scale.Get(ctx, r.m, scale.Target{APIVersion: ref.APIVersion, Kind: ref.Kind, Namespace: namespace, Name: ref.Name})
	if err != nil {
		return 0, err
	}
	return s.Spec.Replicas, nil
}

// report sets a budget's status, and returns when an eviction that it still counts will time out.
func report(b *budget, selected []*corev1.Pod, expected int32, countErr error, now time.Time) (recheckIn time.Duration) {
	s := &b.Status
	evicted := map[string]metav1.Time{}
	s.ObservedGeneration, s.ExpectedPods, s.CurrentHealthy = b.Generation, expected, 0
	for _, pod := range pods.Filter(selected, pods.Active) {
		// A StatefulSet's new pod has the name of the one that was evicted.
		at, listed := s.DisruptedPods[pod.Name]
		if left := at.Add(evictionTimeout).Sub(now); listed && left > 0 && !at.Before(&pod.CreationTimestamp) {
			evicted[pod.Name], recheckIn = at, control.Sooner(recheckIn, left)
		} else if pods.Ready(pod) {
			s.CurrentHealthy++
		}
	}
	s.DisruptedPods, s.DesiredHealthy = evicted, pods.Share(b.Spec.MinAvailable, expected, true)
	if b.Spec.MaxUnavailable != nil {
		s.DesiredHealthy = max(expected-pods.Share(b.Spec.MaxUnavailable, expected, true), 0)
	}
	if s.DisruptionsAllowed = max(s.CurrentHealthy-s.DesiredHealthy, 0); expected == 0 {
		s.DisruptionsAllowed = 0
	}
	c := metav1.Condition{Type: policyv1.DisruptionAllowedCondition, Status: metav1.ConditionFalse, Reason: policyv1.InsufficientPodsReason, ObservedGeneration: b.Generation}
	if countErr != nil {
		c.Reason, c.Message = policyv1.SyncFailedReason, countErr.Error()
	} else if s.DisruptionsAllowed > 0 {
		c.Status, c.Reason = metav1.ConditionTrue, policyv1.SufficientPodsReason
	}
	meta.SetStatusCondition(&s.Conditions, c)
	return recheckIn
}
