package volume

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

func (r *reconciler) reconcileVolume(ctx context.Context, v *volume) error {
	holder, err := r.holderOf(ctx, v)
	if err != nil {
		return fmt.Errorf("looking up the volume's claim: %w", err)
	}
	provisioned := metav1.HasAnnotation(v.ObjectMeta, volumehelper.AnnDynamicallyProvisioned)
	phase, message := corev1.VolumeBound, ""
	switch {
	case v.Spec.ClaimRef == nil || v.Spec.ClaimRef.UID == "":
		phase = corev1.VolumeAvailable
	case holder != nil && (holder.Spec.VolumeName == "" || holder.Spec.VolumeName == v.Name):
	case holder != nil && !provisioned: // The claim took another volume, so this one was never used.
		return r.m.Change(ctx, v, unbind)
	default:
		phase, message = released(v)
	}
	if v.Status.Phase != phase && (v.Status.Phase != corev1.VolumeFailed || phase != corev1.VolumeReleased) {
		if message != "" {
			r.events.Event(v, corev1.EventTypeWarning, "VolumeFailedDelete", message)
		}
		return r.m.ChangeStatus(ctx, v, func(v *volume) { v.Status.Phase, v.Status.Message = phase, message })
	}
	switch {
	case phase == corev1.VolumeBound:
	case v.DeletionTimestamp != nil:
		return r.m.Change(ctx, v, r.letGo)
	case phase == corev1.VolumeReleased && isBuiltIn(v) && v.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
		return r.m.Delete(ctx, v, control.Unchanged(v))
	}
	return nil
}

// holderOf returns the very claim that a volume is bound to, or nil. Only the server can say that it is gone.
func (r *reconciler) holderOf(ctx context.Context, v *volume) (*claim, error) {
	ref := v.Spec.ClaimRef
	if ref == nil || ref.UID == "" {
		return nil, nil
	}
	c := r.claims.Get(ref.Namespace, ref.Name)
	if c == nil || c.UID != ref.UID {
		c = &claim{}
		if err := r.m.Live.Get(ctx, claimOf(v), c); err != nil || c.UID != ref.UID {
			return nil, client.IgnoreNotFound(err)
		}
	}
	return c, nil
}

func unbind(v *volume) {
	if v.Spec.ClaimRef.UID = ""; metav1.HasAnnotation(v.ObjectMeta, volumehelper.AnnBoundByController) {
		v.Spec.ClaimRef = nil
		delete(v.Annotations, volumehelper.AnnBoundByController)
	}
}

// released returns the phase of a volume whose claim is gone.
func released(v *volume) (corev1.PersistentVolumePhase, string) {
	switch policy := v.Spec.PersistentVolumeReclaimPolicy; {
	case policy == corev1.PersistentVolumeReclaimRecycle:
		return corev1.VolumeFailed, "persistentVolumeReclaimPolicy Recycle is not supported, and the data was left in place"
	case policy == corev1.PersistentVolumeReclaimDelete && !metav1.HasAnnotation(v.ObjectMeta, volumehelper.AnnDynamicallyProvisioned):
		return corev1.VolumeFailed, "No provisioner made this volume, so none will delete it: remove the data and the volume by hand"
	}
	return corev1.VolumeReleased, ""
}

// letGo removes our finalizer, and that of a node which is no longer there to do so.
func (r *reconciler) letGo(v *volume) {
	controllerutil.RemoveFinalizer(v, cluster.VolumeProtection)
	if !slices.ContainsFunc(r.nodes.All(), func(node *corev1.Node) bool {
		return cluster.VolumeNode(node.Name) == v.Labels[cluster.VolumeNodeLabel]
	}) {
		controllerutil.RemoveFinalizer(v, cluster.FolderFinalizer)
	}
}
