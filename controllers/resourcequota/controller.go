// Package resourcequota recounts what each ResourceQuota's namespace uses. Admission adds to the count as
// objects come; only this controller takes away from it.
package resourcequota

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	quotav1 "k8s.io/apiserver/pkg/quota/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/quota"
)

// inFlight is how long an object that admission has charged may take to reach the cache. Lowering the count
// sooner would give its share away a second time.
const inFlight = 500 * time.Millisecond

type reconciler struct {
	m      *control.Manager
	quotas control.Store[*corev1.ResourceQuota]
	pods   control.Store[*corev1.Pod]
	// sighted holds the version of each quota, and when we first saw that one.
	sighted map[control.Key]sighting
}

type sighting struct {
	version string
	at      time.Time
}

// Add adds the controller.
func Add(m *control.Manager) {
	r := &reconciler{m, m.Cache[*corev1.ResourceQuota](), m.Cache[*corev1.Pod](), map[control.Key]sighting{}}
	c := control.New(m, "resourcequota", 1, r.reconcile)
	r.quotas.OnEither(func(q *corev1.ResourceQuota) { c.Enqueue(control.KeyOf(q)) })
	m.OnAnyChange(func(groupKind schema.GroupKind, old, now client.Object) {
		quotas := r.quotas.In(cmp.Or(old, now).GetNamespace())
		if len(quotas) == 0 {
			return
		}
		if kind, _ := m.Kinds.Get(groupKind); old == nil || now == nil || quota.For(kind.Resource.GroupResource()).Weighs() {
			for _, q := range quotas {
				c.EnqueueAfter(control.KeyOf(q), 50*time.Millisecond)
			}
		}
	})
}

func (r *reconciler) reconcile(ctx context.Context, key control.Key) (recheckIn time.Duration, _ error) {
	q, now := r.quotas.Get(key.Namespace, key.Name), r.m.Clock.Now()
	if q == nil {
		delete(r.sighted, key)
		return 0, nil
	}
	if r.sighted[key].version != q.ResourceVersion {
		r.sighted[key] = sighting{q.ResourceVersion, now}
	}
	used, complete, err := r.count(q, now)
	if err != nil {
		return 0, err
	}
	if !complete {
		recheckIn = time.Second
	} else if len(used) < len(q.Spec.Hard) { // A kind that it names may be defined later.
		recheckIn = time.Minute
	}
	kept := quotav1.Max(used, quotav1.Mask(q.Status.Used, quotav1.ResourceNames(q.Spec.Hard)))
	if wait := r.sighted[key].at.Add(inFlight).Sub(now); wait > 0 && !quotav1.Equals(kept, used) {
		recheckIn = wait
	} else {
		maps.Copy(kept, used)
	}
	for _, pod := range pods.Filter(r.pods.In(q.Namespace), pods.Terminating) {
		recheckIn = control.Sooner(recheckIn, chargedUntil(pod).Sub(now))
	}
	return recheckIn, r.m.ChangeStatus(ctx, q, func(q *corev1.ResourceQuota) {
		q.Status = corev1.ResourceQuotaStatus{Hard: q.Spec.Hard, Used: kept}
	})
}

// count leaves out the kinds whose caches are not full yet.
func (r *reconciler) count(q *corev1.ResourceQuota, now time.Time) (used corev1.ResourceList, complete bool, _ error) {
	kinds, limited := r.m.Kinds.All(), quotav1.ResourceNames(q.Spec.Hard)
	used, complete = corev1.ResourceList{}, len(kinds) > 0
	for _, kind := range kinds {
		evaluator := quota.For(kind.Resource.GroupResource())
		if !kind.Namespaced || !kind.Stored() || kind.IsEvent() || len(evaluator.MatchingResources(limited)) == 0 {
			continue
		}
		objects, full := r.m.CachedIn(kind.GroupKind(), q.Namespace)
		if complete = complete && full; !full {
			continue
		}
		items := make([]runtime.Object, len(objects))
		for i, obj := range objects {
			items[i] = charged(obj, now)
		}
		total, err := evaluator.Total(q.Spec, items)
		if err != nil {
			return nil, false, fmt.Errorf("counting %s: %w", kind.Resource.Resource, err)
		}
		used = quotav1.Add(used, total)
	}
	return used, complete, nil
}

// charged counts a pod that is long overdue to stop as one that has. On a lost node it would otherwise hold
// the very share that its replacement needs.
func charged(obj client.Object, now time.Time) runtime.Object {
	pod, ok := obj.(*corev1.Pod)
	if !ok || !pods.Terminating(pod) || now.Before(chargedUntil(pod)) {
		return obj
	}
	ended := pod.DeepCopy()
	ended.Status.Phase = corev1.PodFailed
	return ended
}

// chargedUntil allows a deleted pod its grace period twice, since the timestamp already includes one.
func chargedUntil(pod *corev1.Pod) time.Time {
	return pod.DeletionTimestamp.Add(time.Duration(ptr.Deref(pod.DeletionGracePeriodSeconds, 0)) * time.Second)
}
