package core

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var volumeKind = registry.Kind[*corev1.PersistentVolume]{
	Resource:      "persistentvolumes",
	ShortNames:    []string{"pv"},
	ClusterScoped: true,
	ReturnDeleted: true,
	Default: func(pv *corev1.PersistentVolume) {
		registry.Default(&pv.Status.Phase, corev1.VolumePending)
		registry.Default(&pv.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
		registry.DefaultPtr(&pv.Spec.VolumeMode, corev1.PersistentVolumeFilesystem)
		podspec.RoundUp(pv.Spec.Capacity)
		podspec.DefaultVolumeSource(&pv.Spec.PersistentVolumeSource)
	},
	PrepareCreate: func(_ context.Context, pv *corev1.PersistentVolume) {
		pv.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumePending, LastPhaseTransitionTime: new(metav1.Now())}
		protect(pv, "kubernetes.io/pv-protection")
	},
	Validate: validateVolume,
	ValidateUpdate: func(f check.Field, pv, old *corev1.PersistentVolume) {
		f.At("spec", "persistentvolumesource").Forbid(!equality.Semantic.DeepEqual(pv.Spec.PersistentVolumeSource, old.Spec.PersistentVolumeSource), "is immutable after creation")
		f.At("volumeMode").Immutable(pv.Spec.VolumeMode, old.Spec.VolumeMode)
		if old.Spec.NodeAffinity != nil {
			f.At("nodeAffinity").Immutable(pv.Spec.NodeAffinity, old.Spec.NodeAffinity)
		}
	},
	Parts: map[string]registry.Part[*corev1.PersistentVolume]{"status": {Ignores: "spec", Take: func(into, from *corev1.PersistentVolume) {
		before := into.Status
		registry.TakeStatus(into, from)
		registry.Default(&into.Status.LastPhaseTransitionTime, before.LastPhaseTransitionTime)
		if into.Status.Phase != before.Phase && into.Status.LastPhaseTransitionTime.Equal(before.LastPhaseTransitionTime) {
			into.Status.LastPhaseTransitionTime = new(metav1.Now())
		}
	}}},
	Row: func(pv *corev1.PersistentVolume) table.Row {
		var claim string
		if ref := pv.Spec.ClaimRef; ref != nil {
			claim = ref.Namespace + "/" + ref.Name
		}
		return table.Row{
			table.Name(pv), table.Text("Capacity", pv.Spec.Capacity.Storage().String()), accessModesCell(pv.Spec.AccessModes),
			table.Text("Reclaim Policy", pv.Spec.PersistentVolumeReclaimPolicy), phaseCell(pv, pv.Status.Phase), table.Text("Claim", claim),
			table.Text("StorageClass", pv.Spec.StorageClassName), table.Optional("VolumeAttributesClass", pv.Spec.VolumeAttributesClassName),
			table.Text("Reason", pv.Status.Reason), table.Age(pv), table.Optional("VolumeMode", pv.Spec.VolumeMode).Wide(),
		}
	},
}

var claimKind = registry.Kind[*corev1.PersistentVolumeClaim]{
	Resource:      "persistentvolumeclaims",
	ShortNames:    []string{"pvc"},
	ReturnDeleted: true,
	Default: func(pvc *corev1.PersistentVolumeClaim) {
		registry.Default(&pvc.Status.Phase, corev1.ClaimPending)
		podspec.DefaultClaim(&pvc.Spec)
	},
	PrepareCreate: func(_ context.Context, pvc *corev1.PersistentVolumeClaim) {
		protect(pvc, "kubernetes.io/pvc-protection")
		if source := pvc.Spec.DataSource; source != nil {
			registry.DefaultPtr(&pvc.Spec.DataSourceRef, corev1.TypedObjectReference{APIGroup: source.APIGroup, Kind: source.Kind, Name: source.Name})
		} else if ref := pvc.Spec.DataSourceRef; ref != nil && ref.Namespace == nil {
			pvc.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ref.APIGroup, Kind: ref.Kind, Name: ref.Name}
		}
	},
	Validate:       func(f check.Field, pvc *corev1.PersistentVolumeClaim) { podspec.ValidateClaim(f.At("spec"), &pvc.Spec) },
	ValidateUpdate: validateClaimUpdate,
	Row: func(pvc *corev1.PersistentVolumeClaim) table.Row {
		var capacity string
		if pvc.Spec.VolumeName != "" {
			capacity = pvc.Status.Capacity.Storage().String()
		}
		return table.Row{
			table.Name(pvc), phaseCell(pvc, pvc.Status.Phase), table.Text("Volume", pvc.Spec.VolumeName), table.Text("Capacity", capacity),
			accessModesCell(pvc.Status.AccessModes), table.Text("StorageClass", cmp.Or(pvc.Annotations[corev1.BetaStorageClassAnnotation], ptr.Deref(pvc.Spec.StorageClassName, ""))),
			table.Optional("VolumeAttributesClass", pvc.Spec.VolumeAttributesClassName), table.Age(pvc), table.Optional("VolumeMode", pvc.Spec.VolumeMode).Wide(),
		}
	},
}

// protect adds the finalizer that keeps storage from going while it is in use.
func protect(obj metav1.Object, finalizer string) {
	if !slices.Contains(obj.GetFinalizers(), finalizer) {
		obj.SetFinalizers(append(obj.GetFinalizers(), finalizer))
	}
}

func validateVolume(f check.Field, pv *corev1.PersistentVolume) {
	f = f.At("spec")
	spec := &pv.Spec
	podspec.ValidateAccessModes(f.At("accessModes"), spec.AccessModes)
	f.At("capacity").Require(len(spec.Capacity) > 0)
	for name, amount := range spec.Capacity {
		f.At("capacity").Enum(name, corev1.ResourceStorage)
		f.At("capacity").Key(string(name)).Want(amount.Sign() > 0, amount.String(), "must be greater than zero")
	}
	f.At("persistentVolumeReclaimPolicy").Enum(spec.PersistentVolumeReclaimPolicy,
		corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRecycle, corev1.PersistentVolumeReclaimRetain)
	f.At("volumeMode").OptionalEnum(spec.VolumeMode, corev1.PersistentVolumeFilesystem, corev1.PersistentVolumeBlock)
	f.At("storageClassName").Optional(spec.StorageClassName, check.Subdomain)
	if spec.NodeAffinity != nil && f.At("nodeAffinity", "required").Require(spec.NodeAffinity.Required != nil) {
		podspec.ValidateNodeSelector(f.At("nodeAffinity", "required"), spec.NodeAffinity.Required)
	}
	f.OneMember(&spec.PersistentVolumeSource, "volume type")
	podspec.RequireVolumeFields(f, &spec.PersistentVolumeSource)
	f.At("hostPath").IfSet(spec.HostPath, podspec.ValidateHostPath)
	f.At("nfs").IfSet(spec.NFS, podspec.ValidateNFS)
	if spec.Local != nil {
		f.At("local", "path").Is(spec.Local.Path, check.NoBacksteps)
		f.At("nodeAffinity").Require(spec.NodeAffinity != nil)
	}
	if spec.CSI != nil {
		f.At("csi", "driver").Optional(spec.CSI.Driver, check.DriverName)
	}
}

func validateClaimUpdate(f check.Field, pvc, old *corev1.PersistentVolumeClaim) {
	allowed := old.Spec.DeepCopy()
	registry.Default(&allowed.VolumeName, pvc.Spec.VolumeName)
	registry.Default(&allowed.StorageClassName, pvc.Spec.StorageClassName)
	if old.Status.Phase == corev1.ClaimBound {
		size := pvc.Spec.Resources.Requests.Storage()
		shrunk := size.Cmp(*old.Spec.Resources.Requests.Storage()) < 0 && size.Cmp(*old.Status.Capacity.Storage()) <= 0
		f.At("spec", "resources", "requests", "storage").Forbid(shrunk, "field can not be less than status.capacity")
		allowed.Resources.Requests, allowed.VolumeAttributesClassName = pvc.Spec.Resources.Requests, pvc.Spec.VolumeAttributesClassName
	}
	f.At("spec").Forbid(!equality.Semantic.DeepEqual(allowed, &pvc.Spec), "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims")
}

func phaseCell[P ~string](obj metav1.Object, phase P) table.Cell {
	if obj.GetDeletionTimestamp() != nil {
		phase = "Terminating"
	}
	return table.Text("Status", phase)
}

func accessModesCell(modes []corev1.PersistentVolumeAccessMode) table.Cell {
	short := map[corev1.PersistentVolumeAccessMode]string{corev1.ReadWriteOnce: "RWO", corev1.ReadOnlyMany: "ROX", corev1.ReadWriteMany: "RWX", corev1.ReadWriteOncePod: "RWOP"}
	var names []string
	for _, mode := range modes {
		names = append(names, short[mode])
	}
	return table.Text("Access Modes", strings.Join(names, ","))
}
