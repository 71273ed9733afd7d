// Package deployment rolls Deployments out by sizing their ReplicaSets.
package deployment

import (
	"context"
	"errors"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

var kind = appsv1.SchemeGroupVersion.WithKind("Deployment")

type reconciler struct {
	m      *control.Manager
	events record.EventRecorder
	sets   control.Store[*appsv1.ReplicaSet]
	family *control.Family[*appsv1.Deployment, *appsv1.ReplicaSet]
}

// Add adds the controller.
func Add(m *control.Manager) {
	r := &reconciler{m: m, events: m.Recorder("deployment-controller"), sets: m.Cache[*appsv1.ReplicaSet]()}
	deployments := m.Cache[*appsv1.Deployment]()
	r.family = control.NewFamily(control.For(m, "deployment", deployments, r.reconcile), deployments, r.sets,
		func(d *appsv1.Deployment) *metav1.LabelSelector { return d.Spec.Selector })
}

func (r *reconciler) reconcile(ctx context.Context, d *appsv1.Deployment) (time.Duration, error) {
	owned, err := r.family.Claim(ctx, d)
	if err != nil {
		return 0, err
	}
	p := decide(d, owned)
	if p.Create != nil && r.sets.Get(d.Namespace, p.Create.Name) != nil {
		return 0, r.m.ChangeStatus(ctx, d, func(d *appsv1.Deployment) {
			d.Status.CollisionCount = new(ptr.Deref(d.Status.CollisionCount, 0) + 1)
		})
	}
	createErr := r.create(ctx, d, p.Create)
	applyErr := errors.Join(createErr, r.apply(ctx, d, p))

	seen, now := observe(d, r.family.Children(d)), r.m.Clock.Now()
	status := seen.status(createErr, now)
	err = r.m.ChangeStatus(ctx, d, func(d *appsv1.Deployment) {
		d.Status = status
		if seen.current != nil {
			metav1.SetMetaDataAnnotation(&d.ObjectMeta, revisionAnnotation, seen.current.Annotations[revisionAnnotation])
		}
	})
	return untilDeadline(d, &status, now), errors.Join(applyErr, err)
}

func (r *reconciler) create(ctx context.Context, d *appsv1.Deployment, rs *appsv1.ReplicaSet) error {
	if rs == nil {
		return nil
	}
	if err := r.m.Create(ctx, rs); err != nil {
		r.events.Eventf(d, corev1.EventTypeWarning, reasonCreateError, "Failed to create new replica set %q: %v", rs.Name, err)
		return fmt.Errorf("creating replica set %q: %w", rs.Name, err)
	}
	r.announce(d, rs, 0)
	return nil
}

func (r *reconciler) apply(ctx context.Context, d *appsv1.Deployment, p plan) error {
	for _, u := range p.Update {
		if err := r.m.Update(ctx, u.To); err != nil {
			return fmt.Errorf("updating replica set %q: %w", u.To.Name, err)
		}
		r.announce(d, u.To, size(u.From))
	}
	return control.Each(p.Delete, func(rs *appsv1.ReplicaSet) error { return r.m.Delete(ctx, rs, control.Unchanged(rs)) })
}

func (r *reconciler) announce(d *appsv1.Deployment, rs *appsv1.ReplicaSet, from int32) {
	direction := "up"
	if size(rs) < from {
		direction = "down"
	}
	if size(rs) != from {
		r.events.Eventf(d, corev1.EventTypeNormal, "ScalingReplicaSet", "Scaled %s replica set %s from %d to %d", direction, rs.Name, from, size(rs))
	}
}
