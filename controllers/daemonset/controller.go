// Package daemonset keeps one pod of each DaemonSet on every node that suits it.
package daemonset

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/history"
	"wherry.dev/wherry/controllers/internal/pods"
)

var kind = appsv1.SchemeGroupVersion.WithKind("DaemonSet")

type reconciler struct {
	m       *control.Manager
	pods    pods.Writer
	nodes   control.Store[*corev1.Node]
	family  *control.Family[*appsv1.DaemonSet, *corev1.Pod]
	history *history.Keeper[*appsv1.DaemonSet]
}

// Add adds the controller.
func Add(m *control.Manager) {
	owners := m.Cache[*appsv1.DaemonSet]()
	r := &reconciler{m: m, pods: pods.Writer{Manager: m, Events: m.Recorder("daemonset-controller")}, nodes: m.Cache[*corev1.Node]()}
	c := control.For(m, "daemonset", owners, r.reconcile)
	r.family = control.NewFamily(c, owners, m.Cache[*corev1.Pod](), func(ds *appsv1.DaemonSet) *metav1.LabelSelector { return ds.Spec.Selector })
	r.family.Patience = patience
	r.history = history.NewKeeper(m, c, kind, func(ds *appsv1.DaemonSet) history.Spec {
		return history.Spec{Selector: ds.Spec.Selector, Template: &ds.Spec.Template, Collisions: ds.Status.CollisionCount}
	})
	r.nodes.OnChange(func(old, now *corev1.Node) {
		if old == nil || now == nil || !maps.Equal(old.Labels, now.Labels) || !equality.Semantic.DeepEqual(old.Spec.Taints, now.Spec.Taints) {
			control.EnqueueAll(c, owners.All())
		}
	})
}

func patience(ds *appsv1.DaemonSet, was *corev1.Pod) time.Duration {
	if ds.Status.UpdatedNumberScheduled < ds.Status.CurrentNumberScheduled {
		return 0 // A pod that gets ready lets the rollout go on.
	}
	return pods.Patience(was, ds.Status.CurrentNumberScheduled-ds.Status.NumberReady)
}

func (r *reconciler) reconcile(ctx context.Context, ds *appsv1.DaemonSet) (time.Duration, error) {
	if ds.DeletionTimestamp != nil {
		return 0, nil
	}
	owned, err := r.family.Claim(ctx, ds)
	if err != nil {
		return 0, err
	}
	h, err := r.history.Record(ctx, ds)
	if err != nil {
		return 0, fmt.Errorf("recording the revision: %w", err)
	}
	hash, nodes, now := h.Latest.Labels[appsv1.ControllerRevisionHashLabelKey], r.nodes.All(), r.m.Clock.Now()
	p := decide(observe(ds, hash, nodes, owned, now))
	fresh := make([]*corev1.Pod, len(p.Create))
	for i, node := range p.Create {
		fresh[i] = newPod(ds, hash, node)
	}
	applyErr := errors.Join(r.pods.Create(ctx, ds, fresh), r.pods.Delete(ctx, ds, p.Delete))

	owned = r.family.Children(ds)
	seen, inUse := observe(ds, hash, nodes, owned, now), sets.New[string]()
	for _, pod := range owned {
		inUse.Insert(hashOf(pod))
	}
	return control.Sooner(p.RecheckIn, seen.available.Next(owned)), errors.Join(applyErr,
		r.m.ChangeStatus(ctx, ds, func(ds *appsv1.DaemonSet) { ds.Status = seen.status(h.Collisions) }),
		r.history.Prune(ctx, h, ds.Spec.RevisionHistoryLimit, inUse))
}
