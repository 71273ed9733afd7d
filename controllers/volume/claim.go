package volume

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

const claimProtection = "kubernetes.io/pvc-protection"

func (r *reconciler) reconcileClaim(ctx context.Context, c *claim) error {
	switch {
	case c.DeletionTimestamp != nil:
		return r.releaseClaim(ctx, c)
	case c.Spec.VolumeName == "":
		return r.findVolume(ctx, c)
	}
	v := r.volumes.Get("", c.Spec.VolumeName)
	wasBound := metav1.HasAnnotation(c.ObjectMeta, volumehelper.AnnBindCompleted)
	switch {
	case v == nil && wasBound:
		return r.lose(ctx, c, "ClaimLost", "Bound claim has lost its PersistentVolume")
	case v == nil:
		return nil
	case v.Spec.ClaimRef != nil && !volumehelper.IsVolumeBoundToClaim(v, c) && wasBound:
		return r.lose(ctx, c, "ClaimMisbound", "Two claims are bound to the same volume, this one is bound incorrectly")
	case v.Spec.ClaimRef != nil && !volumehelper.IsVolumeBoundToClaim(v, c):
		r.events.Eventf(c, corev1.EventTypeWarning, "FailedBinding", "volume %q already bound to a different claim", v.Name)
		return nil
	}
	if why := mismatch(v, c); why != "" && v.Spec.ClaimRef == nil {
		r.events.Eventf(c, corev1.EventTypeWarning, "VolumeMismatch", "Cannot bind to requested volume %q: %s", v.Name, why)
		return nil
	}
	return r.bind(ctx, c, v)
}

// mismatch says why a volume that a claim asks for by name will not do.
func mismatch(v *volume, c *claim) string {
	switch {
	case v.DeletionTimestamp != nil:
		return "it is being deleted"
	case v.Spec.Capacity.Storage().Cmp(*c.Spec.Resources.Requests.Storage()) < 0:
		return "requested PV is too small"
	case volumehelper.GetPersistentVolumeClass(v) != volumehelper.GetPersistentVolumeClaimClass(c):
		return "storageClassName does not match"
	case volumehelper.CheckVolumeModeMismatches(&c.Spec, &v.Spec):
		return "incompatible volumeMode"
	case !volumehelper.CheckAccessModes(c, v):
		return "incompatible accessMode"
	}
	return ""
}

func (r *reconciler) findVolume(ctx context.Context, c *claim) error {
	class := r.classes.Get("", volumehelper.GetPersistentVolumeClaimClass(c))
	onUse := class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
	candidates := slices.DeleteFunc(slices.Concat(r.reservedFor(control.KeyOf(c).String()), r.reservedFor("")), func(v *volume) bool {
		return !volumehelper.CheckAccessModes(c, v)
	})
	v, err := volumehelper.FindMatchingVolume(c, candidates, nil, nil, onUse, true)
	if err != nil {
		return fmt.Errorf("matching volumes: %w", err)
	}
	if v != nil {
		return r.bind(ctx, c, v)
	}
	if fallback := r.defaultClass(); fallback != nil && !volumehelper.PersistentVolumeClaimHasClass(c) {
		return r.m.Change(ctx, c, func(c *claim) { c.Spec.StorageClassName = new(fallback.Name) })
	}
	switch name := volumehelper.GetPersistentVolumeClaimClass(c); {
	case name == "":
		r.events.Event(c, corev1.EventTypeNormal, "FailedBinding", "no persistent volumes available for this claim and no storage class is set")
	case class == nil:
		r.events.Eventf(c, corev1.EventTypeWarning, "ProvisioningFailed", "storageclass.storage.k8s.io %q not found", name)
	case onUse && !volumehelper.IsDelayBindingProvisioning(c):
		r.events.Event(c, corev1.EventTypeNormal, "WaitForFirstConsumer", "waiting for first consumer to be created before binding")
	default:
		return r.provision(ctx, c, class)
	}
	return nil
}

// bind makes the next write of a binding. Each one brings on the pass that makes the one after.
func (r *reconciler) bind(ctx context.Context, c *claim, v *volume) error {
	bound, changed, err := volumehelper.GetBindVolumeToClaim(v, c)
	switch want := c.Spec.Resources.Requests.Storage(); {
	case err != nil:
		return err
	case changed:
		return r.m.Update(ctx, bound)
	case !metav1.HasAnnotation(c.ObjectMeta, volumehelper.AnnBindCompleted) || c.Spec.VolumeName == "":
		return r.m.Change(ctx, c, func(c *claim) {
			if c.Spec.VolumeName == "" {
				c.Spec.VolumeName = v.Name
				metav1.SetMetaDataAnnotation(&c.ObjectMeta, volumehelper.AnnBoundByController, "yes")
			}
			metav1.SetMetaDataAnnotation(&c.ObjectMeta, volumehelper.AnnBindCompleted, "yes")
		})
	case v.Spec.Capacity.Storage().Cmp(*want) >= 0:
	case isBuiltIn(v): // A folder has no size of its own.
		r.events.Eventf(c, corev1.EventTypeNormal, "VolumeResizeSuccessful", "Volume %s now has a capacity of %s", v.Name, want)
		return r.m.Change(ctx, v, func(v *volume) { v.Spec.Capacity[corev1.ResourceStorage] = *want })
	default:
		r.events.Eventf(c, corev1.EventTypeNormal, "ExternalExpanding", "Waiting for someone to raise the capacity of volume %s", v.Name)
	}
	return r.m.ChangeStatus(ctx, c, func(c *claim) {
		c.Status.Phase, c.Status.AccessModes, c.Status.Capacity = corev1.ClaimBound, slices.Clone(v.Spec.AccessModes), v.Spec.Capacity.DeepCopy()
	})
}

func (r *reconciler) lose(ctx context.Context, c *claim, reason, message string) error {
	if c.Status.Phase != corev1.ClaimLost {
		r.events.Event(c, corev1.EventTypeWarning, reason, message)
	}
	return r.m.ChangeStatus(ctx, c, func(c *claim) { c.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimLost} })
}

// releaseClaim lets a deleted claim go once no pod on a node has it.
func (r *reconciler) releaseClaim(ctx context.Context, c *claim) error {
	holds := func(pod *corev1.Pod) bool {
		// A pod that only waits for its own ephemeral claim to go has stopped already.
		stopped := ptr.Deref(pod.DeletionGracePeriodSeconds, -1) == 0 && metav1.IsControlledBy(c, pod)
		return pod.Spec.NodeName != "" && !stopped && slices.Contains(pods.Claims(pod), c.Name)
	}
	if !controllerutil.ContainsFinalizer(c, claimProtection) || slices.ContainsFunc(r.usersOf(control.KeyOf(c).String()), holds) {
		return nil
	}
	var live corev1.PodList // The cache may not have a pod that was bound a moment ago.
	if err := r.m.Live.List(ctx, &live, client.InNamespace(c.Namespace)); err != nil {
		return fmt.Errorf("looking for users of the claim: %w", err)
	}
	if slices.ContainsFunc(live.Items, func(pod corev1.Pod) bool { return holds(&pod) }) {
		return nil
	}
	return r.m.Change(ctx, c, func(c *claim) { controllerutil.RemoveFinalizer(c, claimProtection) })
}

func hasEphemeral(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil })
}

func (r *reconciler) createEphemeralClaims(ctx context.Context, pod *corev1.Pod) error {
	if pod == nil || !pods.Active(pod) {
		return nil
	}
	for _, v := range pod.Spec.Volumes {
		name := pod.Name + "-" + v.Name
		if v.Ephemeral == nil || r.claims.Get(pod.Namespace, name) != nil {
			continue
		}
		template := v.Ephemeral.VolumeClaimTemplate.DeepCopy()
		if err := r.m.Create(ctx, &claim{Spec: template.Spec,
			Namespace: pod.Namespace, Name: name, Labels: template.Labels, Annotations: template.Annotations,
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))}}); err != nil {
			r.events.Eventf(pod, corev1.EventTypeWarning, "FailedBinding", "ephemeral volume %s: %v", v.Name, err)
			return fmt.Errorf("creating claim %s: %w", name, err)
		}
	}
	return nil
}
