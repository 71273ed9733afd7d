// Package cronjob starts Jobs on a schedule. A Job is named for the minute that it is due, so none starts twice.
package cronjob

import (
	"cmp"
	"context"
	"fmt"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/lru"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

type reconciler struct {
	m      *control.Manager
	events record.EventRecorder
	jobs   control.Store[*batchv1.Job]
	// announced holds the skipped runs that have had their Event. Every pass until the next run finds them again.
	announced *lru.Cache
}

// Add adds the controller.
func Add(m *control.Manager) {
	r := &reconciler{m, m.Recorder("cronjob-controller"), m.Cache[*batchv1.Job](), lru.New(1024)}
	owners := m.Cache[*batchv1.CronJob]()
	control.WakeOwner(control.For(m, "cronjob", owners, r.reconcile), owners, r.jobs)
}

func (r *reconciler) reconcile(ctx context.Context, cj *batchv1.CronJob) (time.Duration, error) {
	if cj.DeletionTimestamp != nil {
		return 0, nil
	}
	p, err := decide(cj, r.jobs.ControlledBy(cj), r.m.Clock.Now())
	if err != nil {
		r.events.Eventf(cj, corev1.EventTypeWarning, "UnparseableSchedule", "Cannot follow the schedule: %v", err)
		return 0, nil
	}
	r.announce(cj, p.Skipped)
	startErr := r.start(ctx, cj, p)
	if startErr == nil && !p.Start.IsZero() {
		p.LastStart = p.Start
	}
	jobs := r.jobs.ControlledBy(cj)
	if err := r.m.ChangeStatus(ctx, cj, func(cj *batchv1.CronJob) { report(cj, jobs, p.LastStart) }); err != nil || startErr != nil {
		return p.RecheckIn, cmp.Or(startErr, err)
	}
	// Only now: until the status is stored, a finished Job is the one record that its turn was taken.
	return p.RecheckIn, r.delete(ctx, cj, p.Expired)
}

func (r *reconciler) announce(cj *batchv1.CronJob, s skip) {
	due := s.Due.UTC().Format(time.RFC3339)
	key := [...]string{string(cj.UID), s.Reason, due}
	if _, done := r.announced.Get(key); !done && !s.Due.IsZero() {
		r.announced.Add(key, nil)
		r.events.Eventf(cj, corev1.EventTypeWarning, s.Reason, "Not starting the run of %s: %s", due, s.Why)
	}
}

func (r *reconciler) start(ctx context.Context, cj *batchv1.CronJob, p plan) error {
	if p.Start.IsZero() {
		return nil
	}
	if err := r.delete(ctx, cj, p.Replace); err != nil {
		return err
	}
	job := newJob(cj, p.Start)
	if err := r.m.Create(ctx, job); err != nil {
		r.events.Eventf(cj, corev1.EventTypeWarning, "FailedCreate", "Error creating job: %v", err)
		return client.IgnoreAlreadyExists(fmt.Errorf("creating job %s: %w", job.Name, err))
	}
	r.events.Eventf(cj, corev1.EventTypeNormal, "SuccessfulCreate", "Created job %s", job.Name)
	return nil
}

func (r *reconciler) delete(ctx context.Context, cj *batchv1.CronJob, jobs []*batchv1.Job) error {
	return control.Each(jobs, func(job *batchv1.Job) error {
		if err := r.m.Delete(ctx, job); err != nil {
			return fmt.Errorf("deleting job %s: %w", job.Name, err)
		}
		r.events.Eventf(cj, corev1.EventTypeNormal, "SuccessfulDelete", "Deleted job %s", job.Name)
		return nil
	})
}

func newJob(cj *batchv1.CronJob, due time.Time) *batchv1.Job {
	template := cj.Spec.JobTemplate.DeepCopy()
	job := &batchv1.Job{Spec: template.Spec,
		Namespace: cj.Namespace, Name: fmt.Sprintf("%s-%d", cj.Name, due.Unix()/60), Labels: template.Labels, Annotations: template.Annotations,
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(cj, batchv1.SchemeGroupVersion.WithKind("CronJob"))}}
	metav1.SetMetaDataAnnotation(&job.ObjectMeta, batchv1.CronJobScheduledTimestampAnnotation, due.Format(time.RFC3339))
	return job
}
