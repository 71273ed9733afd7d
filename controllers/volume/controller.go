// Package volume binds PersistentVolumeClaims to PersistentVolumes, keeps both from going while in use, and
// provisions the built-in volumes. It never touches data: that happens on the node.
//
// A binding is made on the volume first. Two claims that want one volume therefore meet in a write conflict,
// and a pass that is cut short is finished from the volume's claimRef.
package volume

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)

type reconciler struct {
	m      *control.Manager
	events record.EventRecorder

	claims  control.Store[*claim]
	volumes control.Store[*volume]
	classes control.Store[*storagev1.StorageClass]
	nodes   control.Store[*corev1.Node]
	// These look up by a claim's namespace/name. The volumes that name no claim are under the empty key.
	reservedFor func(string) []*volume
	usersOf     func(string) []*corev1.Pod
}

// Add adds the controllers.
func Add(m *control.Manager) {
	podStore := m.Cache[*corev1.Pod]()
	r := &reconciler{
		m: m, events: m.Recorder("persistentvolume-controller"), claims: m.Cache[*claim](), volumes: m.Cache[*volume](),
		classes: m.Cache[*storagev1.StorageClass](), nodes: m.Cache[*corev1.Node](), usersOf: pods.ByClaim(podStore),
	}
	r.reservedFor = r.volumes.Index("claim", func(v *volume) []string {
		if v.Spec.ClaimRef == nil {
			return []string{""}
		}
		return []string{claimOf(v).String()}
	})
	claims := control.For(m, "volume-claim", r.claims, withoutRecheck(r.reconcileClaim))
	volumes := control.For(m, "volume", r.volumes, withoutRecheck(r.reconcileVolume))
	ephemeral := control.New(m, "ephemeral-volume", 1, func(ctx context.Context, key control.Key) (time.Duration, error) {
		return 0, r.createEphemeralClaims(ctx, podStore.Get(key.Namespace, key.Name))
	})
	defaults := control.New(m, "default-storage-class", 1, withoutRecheck(r.createDefaultClass))
	defaults.Enqueue(struct{}{})

	wakeUnbound := func() {
		for _, c := range r.claims.All() {
			if c.Status.Phase != corev1.ClaimBound {
				claims.Enqueue(control.KeyOf(c))
			}
		}
	}
	r.classes.OnEither(func(*storagev1.StorageClass) { wakeUnbound() })
	r.volumes.OnEither(func(v *volume) {
		if v.Spec.ClaimRef == nil {
			wakeUnbound()
		} else {
			claims.Enqueue(claimOf(v))
		}
	})
	r.claims.OnEither(func(c *claim) {
		control.EnqueueAll(volumes, r.reservedFor(control.KeyOf(c).String()))
		for _, pod := range pods.Filter(r.usersOf(control.KeyOf(c).String()), hasEphemeral) {
			ephemeral.Enqueue(control.KeyOf(pod))
		}
	})
	r.nodes.OnChange(func(old, now *corev1.Node) {
		if now == nil {
			control.EnqueueAll(volumes, r.volumes.All())
		} else if old == nil || !maps.Equal(old.Annotations, now.Annotations) {
			wakeUnbound()
		}
	})
	podStore.OnEither(func(pod *corev1.Pod) {
		for _, name := range pods.Claims(pod) {
			if c := r.claims.Get(pod.Namespace, name); c != nil && c.DeletionTimestamp != nil {
				claims.Enqueue(control.KeyOf(c))
			}
		}
		if hasEphemeral(pod) {
			ephemeral.Enqueue(control.KeyOf(pod))
		}
	})
}

func withoutRecheck[T any](pass func(context.Context, T) error) func(context.Context, T) (time.Duration, error) {
	return func(ctx context.Context, subject T) (time.Duration, error) { return 0, pass(ctx, subject) }
}

func claimOf(v *volume) control.Key {
	return control.Key{Namespace: v.Spec.ClaimRef.Namespace, Name: v.Spec.ClaimRef.Name}
}
