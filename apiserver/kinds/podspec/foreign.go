package podspec

import (
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
)

// Volume types that no node can mount are stored all the same, since a chart may hold them for a
// template that never runs here. A pod that does need one is told so by its node.

// RequireVolumeFields checks that the one member of a volume source has the fields which its type does
// not mark as optional.
func RequireVolumeFields[S corev1.VolumeSource | corev1.PersistentVolumeSource](f check.Field, source *S) {
	for member, value := range reflect.ValueOf(source).Elem().Fields() {
		if value.IsNil() {
			continue
		}
		name, _, _ := strings.Cut(member.Tag.Get("json"), ",")
		for field, content := range value.Elem().Fields() {
			tag := field.Tag.Get("json")
			if kind := content.Kind(); !strings.Contains(tag, ",") && (kind == reflect.String || kind == reflect.Slice) && name != "projected" {
				f.At(name, tag).Require(content.Len() > 0)
			}
		}
	}
}

func defaultForeignVolume(v *corev1.VolumeSource) {
	defaultAzureDisk(v.AzureDisk)
	if v.ISCSI != nil {
		registry.Default(&v.ISCSI.ISCSIInterface, "default")
	}
	if v.RBD != nil {
		defaultRBD(&v.RBD.RBDPool, &v.RBD.RadosUser, &v.RBD.Keyring)
	}
}

// DefaultVolumeSource fills in the source of a PersistentVolume.
func DefaultVolumeSource(v *corev1.PersistentVolumeSource) {
	defaultAzureDisk(v.AzureDisk)
	if v.ISCSI != nil {
		registry.Default(&v.ISCSI.ISCSIInterface, "default")
	}
	if v.RBD != nil {
		defaultRBD(&v.RBD.RBDPool, &v.RBD.RadosUser, &v.RBD.Keyring)
	}
	if v.HostPath != nil {
		registry.DefaultPtr(&v.HostPath.Type, corev1.HostPathUnset)
	}
}

func defaultRBD(pool, user, keyring *string) {
	registry.Default(pool, "rbd")
	registry.Default(user, "admin")
	registry.Default(keyring, "/etc/ceph/keyring")
}

func defaultAzureDisk(disk *corev1.AzureDiskVolumeSource) {
	if disk != nil {
		registry.DefaultPtr(&disk.CachingMode, corev1.AzureDataDiskCachingReadWrite)
		registry.DefaultPtr(&disk.Kind, corev1.AzureSharedBlobDisk)
		registry.DefaultPtr(&disk.FSType, "ext4")
		registry.DefaultPtr(&disk.ReadOnly, false)
	}
}
