package statefulset

import (
	"context"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

// claimStems returns the keys of a set's claims, less their ordinals.
func claimStems(set *appsv1.StatefulSet) (stems []string) {
	for _, template := range set.Spec.VolumeClaimTemplates {
		stems = append(stems, set.Namespace+"/"+template.Name+"-"+set.Name+"-")
	}
	return slices.Compact(slices.Sorted(slices.Values(stems)))
}

func stemOf(claim *corev1.PersistentVolumeClaim) string {
	return claim.Namespace + "/" + strings.TrimRight(claim.Name, "0123456789")
}

// ordinalOfClaim returns the ordinal that a claim's name belongs to, or -1.
func ordinalOfClaim(set *appsv1.StatefulSet, claim *corev1.PersistentVolumeClaim) int {
	for _, template := range set.Spec.VolumeClaimTemplates {
		if ordinal := ordinalIn(claim.Name, template.Name+"-"+set.Name); ordinal >= 0 {
			return ordinal
		}
	}
	return -1
}

// ensureClaims creates the missing claims of an ordinal, and reports whether a new pod could use them all.
func (r *reconciler) ensureClaims(ctx context.Context, seen observed, ordinal int) (usable bool, _ error) {
	set, pod := seen.StatefulSet, podName(seen.StatefulSet, ordinal)
	usable = true
	for _, template := range set.Spec.VolumeClaimTemplates {
		if claim := r.claims.Get(set.Namespace, template.Name+"-"+pod); claim != nil {
			// One that went with an earlier pod, in a scale-down, is about to be collected.
			doomed := slices.ContainsFunc(claim.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.Kind == "Pod" && ref.Name == pod })
			usable = usable && claim.DeletionTimestamp == nil && !doomed
			continue
		}
		template := template.DeepCopy()
		claim := &corev1.PersistentVolumeClaim{Spec: template.Spec,
			Namespace: set.Namespace, Name: template.Name + "-" + pod, Finalizers: template.Finalizers,
			Labels: labels.Merge(template.Labels, set.Spec.Selector.MatchLabels), Annotations: template.Annotations}
		if seen.retention().WhenDeleted == appsv1.DeletePersistentVolumeClaimRetentionPolicyType {
			claim.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(set, kind)}
		}
		if err := r.m.Create(ctx, claim); err != nil {
			r.pods.Events.Eventf(set, corev1.EventTypeWarning, "FailedCreate", "Error creating claim %s: %v", claim.Name, err)
			return false, fmt.Errorf("creating claim %s: %w", claim.Name, err)
		}
		r.pods.Events.Eventf(set, corev1.EventTypeNormal, "SuccessfulCreate", "Created claim: %s", claim.Name)
	}
	return usable, nil
}

func (r *reconciler) setClaimOwners(ctx context.Context, seen observed) error {
	var claims []*corev1.PersistentVolumeClaim
	for _, stem := range claimStems(seen.StatefulSet) {
		claims = append(claims, r.claimsWith(stem)...)
	}
	claims = slices.DeleteFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return ordinalOfClaim(seen.StatefulSet, claim) < 0 })
	return control.Each(claims, func(claim *corev1.PersistentVolumeClaim) error {
		return client.IgnoreNotFound(r.m.Change(ctx, claim, seen.setOwner))
	})
}

func (o observed) retention() appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy {
	return ptr.Deref(o.Spec.PersistentVolumeClaimRetentionPolicy, appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{})
}

// setOwner carries out the retention policy: the garbage collector deletes a claim with whatever owns it.
func (o observed) setOwner(claim *corev1.PersistentVolumeClaim) {
	const remove = appsv1.DeletePersistentVolumeClaimRetentionPolicyType
	ordinal, policy := ordinalOfClaim(o.StatefulSet, claim), o.retention()
	pod := o.pods[ordinal]
	var owner *metav1.OwnerReference
	switch {
	case pod == nil && policy.WhenDeleted == remove:
		return // We give up no data that we are not using, but what was ours stays so.
	case pod != nil && !o.wants(ordinal) && policy.WhenScaled == remove:
		owner = metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))
		owner.BlockOwnerDeletion = nil // The claim waits for the pod.
	case policy.WhenDeleted == remove:
		owner = metav1.NewControllerRef(o.StatefulSet, kind)
	}
	if owner != nil && slices.ContainsFunc(claim.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == owner.UID }) {
		return
	}
	control.Disown(claim, o.StatefulSet)
	if pod != nil {
		control.Disown(claim, pod)
	}
	if owner != nil && metav1.GetControllerOfNoCopy(claim) == nil {
		claim.OwnerReferences = append(claim.OwnerReferences, *owner)
	}
}
