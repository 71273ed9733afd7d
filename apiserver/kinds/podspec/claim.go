package podspec

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
)

// DefaultClaim fills in the spec of a claim or of a claim's template.
func DefaultClaim(spec *corev1.PersistentVolumeClaimSpec) {
	registry.DefaultPtr(&spec.VolumeMode, corev1.PersistentVolumeFilesystem)
	RoundUp(spec.Resources.Requests, spec.Resources.Limits)
}

// ValidateClaim checks the spec of a claim or of a claim's template.
func ValidateClaim(f check.Field, spec *corev1.PersistentVolumeClaimSpec) {
	ValidateAccessModes(f.At("accessModes"), spec.AccessModes)
	f.At("selector").Selector(spec.Selector)
	size, sized := spec.Resources.Requests[corev1.ResourceStorage]
	if f := f.At("resources").Key("storage"); f.Require(sized) {
		f.Want(size.Sign() > 0, size.String(), "must be greater than zero")
	}
	if spec.StorageClassName != nil {
		f.At("storageClassName").Optional(*spec.StorageClassName, check.Subdomain)
	}
	if spec.VolumeAttributesClassName != nil {
		f.At("volumeAttributesClassName").Optional(*spec.VolumeAttributesClassName, check.Subdomain)
	}
	f.At("volumeMode").OptionalEnum(spec.VolumeMode, corev1.PersistentVolumeFilesystem, corev1.PersistentVolumeBlock)
	if source := spec.DataSource; source != nil {
		validateDataSource(f.At("dataSource"), source.APIGroup, source.Kind, source.Name)
	}
	if source := spec.DataSourceRef; source != nil {
		validateDataSource(f.At("dataSourceRef"), source.APIGroup, source.Kind, source.Name)
	}
}

func validateDataSource(f check.Field, group *string, kind, name string) {
	f.At("name").Require(name != "")
	f.At("kind").Require(kind != "")
	if group == nil || *group == "" {
		f.Want(kind == "PersistentVolumeClaim", kind, "must be 'PersistentVolumeClaim' when referencing the default apiGroup")
	}
}

// ValidateAccessModes checks the access modes of a claim or a volume.
func ValidateAccessModes(f check.Field, modes []corev1.PersistentVolumeAccessMode) {
	f.Require(len(modes) > 0)
	for _, mode := range modes {
		f.Enum(mode, corev1.ReadWriteOnce, corev1.ReadOnlyMany, corev1.ReadWriteMany, corev1.ReadWriteOncePod)
	}
	other := func(mode corev1.PersistentVolumeAccessMode) bool { return mode != corev1.ReadWriteOncePod }
	f.Forbid(slices.Contains(modes, corev1.ReadWriteOncePod) && slices.ContainsFunc(modes, other), "may not use ReadWriteOncePod with other access modes")
}
