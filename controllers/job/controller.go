// Package job runs Jobs to completion, and deletes finished ones when their time to live is up.
//
// Each pod counts exactly once, whenever we are killed. It carries a finalizer from birth. When it ends, its
// UID goes into the Job's status; then the finalizer is removed; and only once the cache shows that does
// the UID turn into a number.
package job

import (
	"context"
	"errors"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

var kind = batchv1.SchemeGroupVersion.WithKind("Job")

type reconciler struct {
	m          *control.Manager
	pods       pods.Writer
	jobs       control.Store[*batchv1.Job]
	namespaces control.Store[*corev1.Namespace]
	family     *control.Family[*batchv1.Job, *corev1.Pod]
}

// Add adds the controllers.
func Add(m *control.Manager) {
	store := m.Cache[*corev1.Pod]()
	r := &reconciler{
		m: m, pods: pods.Writer{Manager: m, Events: m.Recorder("job-controller")},
		jobs: m.Cache[*batchv1.Job](), namespaces: m.Cache[*corev1.Namespace](),
	}
	c := control.For(m, "job", r.jobs, r.reconcile)
	r.family = control.NewFamily(c, r.jobs, store, func(job *batchv1.Job) *metav1.LabelSelector { return job.Spec.Selector })

	leftovers := control.For(m, "job-pods", store, r.releaseLeftover)
	r.jobs.OnChange(func(old, now *batchv1.Job) {
		if old != nil && (now == nil || r.isOver(now)) {
			control.EnqueueAll(leftovers, store.ControlledBy(old))
		}
	})
	r.namespaces.OnChange(func(_, ns *corev1.Namespace) {
		if ns != nil && ns.DeletionTimestamp != nil {
			control.EnqueueAll(leftovers, store.In(ns.Name))
		}
	})
}

func isOurs(job *batchv1.Job) bool {
	return ptr.Deref(job.Spec.ManagedBy, batchv1.JobControllerName) == batchv1.JobControllerName
}

// isOver reports whether nothing more will be counted for a Job.
func (r *reconciler) isOver(job *batchv1.Job) bool {
	ns := r.namespaces.Get("", job.Namespace)
	return Outcome(job) != nil || job.DeletionTimestamp != nil || (ns != nil && ns.DeletionTimestamp != nil)
}

// Outcome returns the Complete or Failed condition of a Job that has finished, or nil.
func Outcome(job *batchv1.Job) *batchv1.JobCondition {
	return holding(&job.Status, batchv1.JobComplete, batchv1.JobFailed)
}

func (r *reconciler) reconcile(ctx context.Context, job *batchv1.Job) (time.Duration, error) {
	if outcome := Outcome(job); outcome != nil {
		return r.expire(ctx, job, outcome.LastTransitionTime.Time)
	}
	if !isOurs(job) || r.isOver(job) {
		return 0, nil
	}
	owned, err := r.family.Claim(ctx, job)
	if err != nil {
		return 0, err
	}
	p := decide(job, owned, r.m.Clock.Now())
	// Nothing may follow from a status that was not stored.
	if err := r.m.ChangeStatus(ctx, job, func(job *batchv1.Job) { job.Status = p.Status }); err != nil {
		return 0, err
	}
	r.announce(job, &p.Status)
	if err := errors.Join(r.setTracked(ctx, p.Release, false), r.setTracked(ctx, p.Track, true)); err != nil {
		return p.RecheckIn, err
	}
	fresh := make([]*corev1.Pod, len(p.Create))
	for i, a := range p.Create {
		fresh[i] = newPod(job, a)
	}
	return p.RecheckIn, errors.Join(r.pods.Delete(ctx, job, p.Delete), r.pods.Create(ctx, job, fresh))
}

func (r *reconciler) announce(job *batchv1.Job, status *batchv1.JobStatus) {
	events := r.pods.Events
	switch was, is := holding(&job.Status, batchv1.JobSuspended), holding(status, batchv1.JobSuspended); {
	case was == nil && is != nil:
		events.Event(job, corev1.EventTypeNormal, "Suspended", "Job suspended")
	case was != nil && is == nil:
		events.Event(job, corev1.EventTypeNormal, "Resumed", "Job resumed")
	}
	if c := holding(status, batchv1.JobFailed); c != nil {
		events.Event(job, corev1.EventTypeWarning, c.Reason, c.Message)
	} else if holding(status, batchv1.JobComplete) != nil {
		events.Event(job, corev1.EventTypeNormal, "Completed", "Job completed")
	}
}

func isTracked(pod *corev1.Pod) bool {
	return slices.Contains(pod.Finalizers, batchv1.JobTrackingFinalizer)
}

func (r *reconciler) setTracked(ctx context.Context, all []*corev1.Pod, tracked bool) error {
	return control.Each(all, func(pod *corev1.Pod) error {
		return client.IgnoreNotFound(r.m.Change(ctx, pod, func(pod *corev1.Pod) {
			if tracked {
				controllerutil.AddFinalizer(pod, batchv1.JobTrackingFinalizer)
			} else {
				controllerutil.RemoveFinalizer(pod, batchv1.JobTrackingFinalizer)
			}
		}))
	})
}

// releaseLeftover takes the finalizer off a pod that no Job will count.
func (r *reconciler) releaseLeftover(ctx context.Context, pod *corev1.Pod) (time.Duration, error) {
	if !isTracked(pod) {
		return 0, nil
	}
	if ref := metav1.GetControllerOfNoCopy(pod); ref != nil {
		if ref.APIVersion != kind.GroupVersion().String() || ref.Kind != kind.Kind {
			return 0, nil
		}
		job := r.jobs.Get(pod.Namespace, ref.Name)
		if job == nil || job.UID != ref.UID { // Another manager's Job may not have reached the cache yet.
			job = &batchv1.Job{}
			if err := r.m.Live.Get(ctx, control.Key{Namespace: pod.Namespace, Name: ref.Name}, job); client.IgnoreNotFound(err) != nil {
				return 0, err
			}
		}
		if job.UID == ref.UID && (!isOurs(job) || !r.isOver(job)) {
			return 0, nil
		}
	}
	return 0, r.setTracked(ctx, []*corev1.Pod{pod}, false)
}

func (r *reconciler) expire(ctx context.Context, job *batchv1.Job, finished time.Time) (time.Duration, error) {
	ttl := job.Spec.TTLSecondsAfterFinished
	if ttl == nil || job.DeletionTimestamp != nil {
		return 0, nil
	}
	if left := finished.Add(time.Duration(*ttl) * time.Second).Sub(r.m.Clock.Now()); left > 0 {
		return left, nil
	}
	return 0, r.m.Delete(ctx, job, control.Unchanged(job))
}
