package podspec

import (
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/apiserver/check"
)

func validateVolumes(f check.Field, volumes []corev1.Volume) {
	names := sets.New[string]()
	f.Each(volumes, func(f check.Field, v *corev1.Volume) {
		f.At("name").Required(v.Name, check.DNSLabel)
		f.At("name").Unique(names, v.Name)
		f.OneMember(&v.VolumeSource, "volume type")
		RequireVolumeFields(f, &v.VolumeSource)

		f.At("hostPath").IfSet(v.HostPath, ValidateHostPath)
		f.At("nfs").IfSet(v.NFS, ValidateNFS)
		f.At("projected").IfSet(v.Projected, validateProjected)
		f.At("ephemeral").IfSet(v.Ephemeral, validateEphemeral)
		if v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil {
			f.At("emptyDir", "sizeLimit").Forbid(v.EmptyDir.SizeLimit.Sign() < 0, "must not be negative")
		}
		if s := v.Secret; s != nil {
			f.At("secret", "secretName").Require(s.SecretName != "")
			validateMode(f.At("secret", "defaultMode"), s.DefaultMode)
			f.At("secret", "items").Each(s.Items, validateKeyToPath)
		}
		if c := v.ConfigMap; c != nil {
			f.At("configMap", "name").Require(c.Name != "")
			validateMode(f.At("configMap", "defaultMode"), c.DefaultMode)
			f.At("configMap", "items").Each(c.Items, validateKeyToPath)
		}
		if d := v.DownwardAPI; d != nil {
			validateMode(f.At("downwardAPI", "defaultMode"), d.DefaultMode)
			validateDownwardFiles(f.At("downwardAPI"), d.Items)
		}
		if v.CSI != nil {
			f.At("csi", "driver").Optional(v.CSI.Driver, check.DriverName)
		}
		if v.Image != nil {
			f.At("image", "pullPolicy").Enum(v.Image.PullPolicy, corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever)
		}
	})
}

// ValidateHostPath checks a volume that is a path on the node.
func ValidateHostPath(f check.Field, v *corev1.HostPathVolumeSource) {
	f.At("path").Is(v.Path, check.NoBacksteps)
	f.At("type").OptionalEnum(v.Type, corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate, corev1.HostPathDirectory,
		corev1.HostPathFileOrCreate, corev1.HostPathFile, corev1.HostPathSocket, corev1.HostPathCharDev, corev1.HostPathBlockDev)
}

// ValidateNFS checks a volume that is an NFS export.
func ValidateNFS(f check.Field, v *corev1.NFSVolumeSource) {
	f.At("path").Want(path.IsAbs(v.Path), v.Path, "must be an absolute path")
}

func validateEphemeral(f check.Field, v *corev1.EphemeralVolumeSource) {
	if f = f.At("volumeClaimTemplate"); f.Require(v.VolumeClaimTemplate != nil) {
		f.At("metadata", "labels").Labels(v.VolumeClaimTemplate.Labels)
		f.At("metadata", "annotations").Annotations(v.VolumeClaimTemplate.Annotations)
		ValidateClaim(f.At("spec"), &v.VolumeClaimTemplate.Spec)
	}
}

func validateMode(f check.Field, mode *int32) {
	f.Want(mode == nil || (*mode >= 0 && *mode <= 0o777), mode, "must be a number between 0 and 0777 (octal), both inclusive")
}

// itemPath is the format of a file's place in a volume. Names that start with ".." are the node's own,
// for swapping the content atomically.
func itemPath(value string) []string {
	if strings.HasPrefix(value, "..") && !strings.HasPrefix(value+"/", "../") {
		return []string{"must not start with '..'"}
	}
	return check.RelativePath(value)
}

func validateKeyToPath(f check.Field, item *corev1.KeyToPath) {
	f.At("key").Require(item.Key != "")
	f.At("path").Required(item.Path, itemPath)
	validateMode(f.At("mode"), item.Mode)
}

// validateDownwardFiles reports without the file's index, as Kubernetes does.
func validateDownwardFiles(f check.Field, files []corev1.DownwardAPIVolumeFile) {
	for _, file := range files {
		f.At("path").Required(file.Path, itemPath)
		validateMode(f.At("mode"), file.Mode)
		switch {
		case file.FieldRef != nil:
			validateFieldRef(f.At("fieldRef"), file.FieldRef, fileFields)
			f.Want(file.ResourceFieldRef == nil, "resource", "fieldRef and resourceFieldRef can not be specified simultaneously")
		case file.ResourceFieldRef != nil:
			f.At("resourceFieldRef", "containerName").Require(file.ResourceFieldRef.ContainerName != "")
			validateResourceRef(f.At("resourceFieldRef"), file.ResourceFieldRef)
		default:
			f.Missing("one of fieldRef and resourceFieldRef is required")
		}
	}
}

func validateProjected(volume check.Field, v *corev1.ProjectedVolumeSource) {
	validateMode(volume.At("defaultMode"), v.DefaultMode)
	paths := sets.New[string]()
	occupy := func(path string) {
		volume.Want(path == "" || !paths.Has(path), path, "conflicting duplicate paths")
		paths.Insert(path)
	}
	keys := func(f check.Field, name string, items []corev1.KeyToPath) {
		f.At("name").Require(name != "")
		f.At("items").Each(items, func(f check.Field, item *corev1.KeyToPath) {
			validateKeyToPath(f, item)
			occupy(item.Path)
		})
	}
	volume.At("sources").Each(v.Sources, func(f check.Field, source *corev1.VolumeProjection) {
		f.Forbid(len(check.Members(source)) > 1, "may not specify more than 1 volume type per source")
		if s := source.Secret; s != nil {
			keys(f.At("secret"), s.Name, s.Items)
		}
		if c := source.ConfigMap; c != nil {
			keys(f.At("configMap"), c.Name, c.Items)
		}
		if d := source.DownwardAPI; d != nil {
			validateDownwardFiles(f.At("downwardAPI"), d.Items)
			for _, file := range d.Items {
				occupy(file.Path)
			}
		}
		if token := source.ServiceAccountToken; token != nil {
			f.At("serviceAccountToken", "expirationSeconds").Between(token.ExpirationSeconds, 600, 1<<32)
			volume.At("path").Required(token.Path, itemPath)
		}
		if bundle := source.ClusterTrustBundle; bundle != nil {
			f.At("clusterTrustBundle", "path").Required(bundle.Path, itemPath)
			occupy(bundle.Path)
		}
	})
}
