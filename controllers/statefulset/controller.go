// Package statefulset runs StatefulSets. A pod's name is its identity, and the API allows one pod of a name,
// so a replacement can only come once its predecessor has really gone.
package statefulset

import (
	"context"
	"errors"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/history"
	"wherry.dev/wherry/controllers/internal/pods"
)

var kind = appsv1.SchemeGroupVersion.WithKind("StatefulSet")

type reconciler struct {
	m          *control.Manager
	pods       pods.Writer
	family     *control.Family[*appsv1.StatefulSet, *corev1.Pod]
	history    *history.Keeper[*appsv1.StatefulSet]
	claims     control.Store[*corev1.PersistentVolumeClaim]
	claimsWith func(stem string) []*corev1.PersistentVolumeClaim
}

// Add adds the controller.
func Add(m *control.Manager) {
	owners := m.Cache[*appsv1.StatefulSet]()
	r := &reconciler{m: m, pods: pods.Writer{Manager: m, Events: m.Recorder("statefulset-controller")}, claims: m.Cache[*corev1.PersistentVolumeClaim]()}
	c := control.For(m, "statefulset", owners, r.reconcile)
	r.family = control.NewFamily(c, owners, m.Cache[*corev1.Pod](), func(set *appsv1.StatefulSet) *metav1.LabelSelector { return set.Spec.Selector })
	r.family.Fits = func(set *appsv1.StatefulSet, pod *corev1.Pod) bool { return ordinalIn(pod.Name, set.Name) >= 0 }
	r.history = history.NewKeeper(m, c, kind, func(set *appsv1.StatefulSet) history.Spec {
		return history.Spec{Selector: set.Spec.Selector, Template: &set.Spec.Template, Collisions: set.Status.CollisionCount}
	})
	r.claimsWith = r.claims.Index("stem", func(claim *corev1.PersistentVolumeClaim) []string { return []string{stemOf(claim)} })
	setsWith := owners.Index("stem", claimStems)
	r.claims.OnEither(func(claim *corev1.PersistentVolumeClaim) { control.EnqueueAll(c, setsWith(stemOf(claim))) })
}

func (r *reconciler) reconcile(ctx context.Context, set *appsv1.StatefulSet) (time.Duration, error) {
	if set.DeletionTimestamp != nil {
		return 0, nil
	}
	owned, err := r.family.Claim(ctx, set)
	if err != nil {
		return 0, err
	}
	h, err := r.history.Record(ctx, set)
	if err != nil {
		return 0, fmt.Errorf("recording the revision: %w", err)
	}
	current := h.Latest
	for _, revision := range h.Older {
		if revision.Name == set.Status.CurrentRevision {
			current = revision
		}
	}
	// The whole pass has one time, so that no deadline falls between deciding and asking to be woken.
	now := r.m.Clock.Now()
	seen := observe(set, owned, current.Name, h.Latest.Name, now)
	applyErr := r.apply(ctx, seen, current)

	owned = r.family.Children(set)
	seen = observe(set, owned, current.Name, h.Latest.Name, now)
	inUse, recheckIn := sets.New(current.Name), seen.available.Next(owned)
	for _, pod := range owned {
		inUse.Insert(revisionOf(pod))
		recheckIn = control.Sooner(recheckIn, seen.pause(pod))
	}
	return recheckIn, errors.Join(applyErr,
		r.m.ChangeStatus(ctx, set, func(set *appsv1.StatefulSet) { set.Status = seen.status(h.Collisions) }),
		r.history.Prune(ctx, h, set.Spec.RevisionHistoryLimit, inUse))
}

func (r *reconciler) apply(ctx context.Context, seen observed, current *appsv1.ControllerRevision) error {
	// Who owns a claim decides whether it outlives its pod, so that is settled before any pod goes.
	if err := r.setClaimOwners(ctx, seen); err != nil {
		return err
	}
	p := decide(seen)
	var fresh []*corev1.Pod
	var errs []error
	for _, ordinal := range p.Create {
		usable, err := r.ensureClaims(ctx, seen, ordinal)
		if errs = append(errs, err); err != nil {
			break
		}
		template, revision := &seen.Spec.Template, seen.latest
		if ordinal < seen.firstUpdated() && current.Name != revision {
			if template, err = history.Template(current); err != nil {
				return err
			}
			revision = current.Name
		}
		if usable {
			fresh = append(fresh, newPod(seen.StatefulSet, template, revision, ordinal))
		}
	}
	for ordinal, pod := range seen.pods {
		if pod.Spec.NodeName == "" && pods.Active(pod) && seen.wants(ordinal) { // Its claim may have been deleted under it.
			_, err := r.ensureClaims(ctx, seen, ordinal)
			errs = append(errs, err)
		}
	}
	return errors.Join(errors.Join(errs...), r.pods.Create(ctx, seen.StatefulSet, fresh), r.pods.Delete(ctx, seen.StatefulSet, p.Delete))
}
