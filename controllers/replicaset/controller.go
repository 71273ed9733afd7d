// Package replicaset keeps the wanted number of pods for ReplicaSets and ReplicationControllers.
package replicaset

import (
	"context"
	"errors"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

// Add adds a controller for each of the two kinds.
func Add(m *control.Manager) {
	add(m, "replicaset", &reconciler[*appsv1.ReplicaSet]{
		kind:      appsv1.SchemeGroupVersion.WithKind("ReplicaSet"),
		view:      func(rs *appsv1.ReplicaSet) *appsv1.ReplicaSet { return rs },
		setStatus: func(rs *appsv1.ReplicaSet, status appsv1.ReplicaSetStatus) { rs.Status = status },
	})
	add(m, "replication", &reconciler[*corev1.ReplicationController]{
		kind: corev1.SchemeGroupVersion.WithKind("ReplicationController"), view: asReplicaSet, setStatus: setReplicationStatus,
	})
}

type reconciler[T control.Object] struct {
	kind      schema.GroupVersionKind
	view      func(T) *appsv1.ReplicaSet
	setStatus func(T, appsv1.ReplicaSetStatus)

	m      *control.Manager
	family *control.Family[T, *corev1.Pod]
	pods   pods.Writer
}

func add[T control.Object](m *control.Manager, name string, r *reconciler[T]) {
	owners := m.Cache[T]()
	r.m, r.pods = m, pods.Writer{Manager: m, Events: m.Recorder(name + "-controller")}
	r.family = control.NewFamily(control.For(m, name, owners, r.reconcile), owners, m.Cache[*corev1.Pod](),
		func(owner T) *metav1.LabelSelector { return r.view(owner).Spec.Selector })
	r.family.Patience = func(owner T, was *corev1.Pod) time.Duration { return patience(r.view(owner), was) }
}

func patience(rs *appsv1.ReplicaSet, was *corev1.Pod) time.Duration {
	return pods.Patience(was, rs.Status.Replicas-rs.Status.ReadyReplicas)
}

func (r *reconciler[T]) reconcile(ctx context.Context, owner T) (time.Duration, error) {
	owned, err := r.family.Claim(ctx, owner)
	if err != nil {
		return 0, err
	}
	rs := r.view(owner)
	p := decide(rs, owned, r.m.Clock.Now())
	fresh := make([]*corev1.Pod, p.Create)
	for i := range fresh {
		fresh[i] = pods.FromTemplate(&rs.Spec.Template, owner, r.kind)
	}
	createErr, deleteErr := r.pods.Create(ctx, owner, fresh), r.pods.Delete(ctx, owner, p.Delete)

	// Counting afresh lets a Deployment trust the status of any generation that we have observed.
	owned, now := r.family.Children(owner), r.m.Clock.Now()
	err = r.m.ChangeStatus(ctx, owner, func(owner T) { r.setStatus(owner, status(rs, owned, createErr, deleteErr, now)) })
	return control.Sooner(p.RecheckIn, availability(rs, now).Next(owned)), errors.Join(createErr, deleteErr, err)
}
