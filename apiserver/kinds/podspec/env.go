package podspec

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/apiserver/check"
)

// The fields of its pod that a container can read. Whole maps fit only in files, and the fields that
// are set after creation only in variables.
var (
	envFields = []string{
		"metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName", "spec.serviceAccountName",
		"status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs",
	}
	fileFields = []string{"metadata.name", "metadata.namespace", "metadata.uid", "metadata.labels", "metadata.annotations"}
	entryField = regexp.MustCompile(`^metadata\.(labels|annotations)\['(.*)'\]$`)
)

func validateEnv(f check.Field, env *corev1.EnvVar) {
	f.At("name").Required(env.Name, validation.IsRelaxedEnvVarName)
	from := env.ValueFrom
	if from == nil {
		return
	}
	f = f.At("valueFrom")
	f.Want(len(check.Members(from)) == 1, "", "must specify exactly one of `fieldRef`, `resourceFieldRef`, `configMapKeyRef`, `secretKeyRef` and `fileKeyRef`")
	f.Want(env.Value == "", "", "may not be specified when `value` is not empty")
	if from.FieldRef != nil {
		validateFieldRef(f.At("fieldRef"), from.FieldRef, envFields)
	}
	f.At("resourceFieldRef").IfSet(from.ResourceFieldRef, validateResourceRef)
	if ref := from.ConfigMapKeyRef; ref != nil {
		validateKeyRef(f.At("configMapKeyRef"), ref.Name, ref.Key)
	}
	if ref := from.SecretKeyRef; ref != nil {
		validateKeyRef(f.At("secretKeyRef"), ref.Name, ref.Key)
	}
	if ref := from.FileKeyRef; ref != nil {
		f.At("fileKeyRef", "volumeName").Required(ref.VolumeName, check.DNSLabel)
		f.At("fileKeyRef", "path").Required(ref.Path, check.NoBacksteps)
		f.At("fileKeyRef", "key").Required(ref.Key, validation.IsRelaxedEnvVarName)
	}
}

func validateKeyRef(f check.Field, name, key string) {
	f.At("name").Is(name, check.Subdomain)
	f.At("key").Required(key, validation.IsConfigMapKey)
}

func validateEnvFrom(f check.Field, from *corev1.EnvFromSource) {
	objectName := func(name string) []string { return apivalidation.NameIsDNSSubdomain(name, true) }
	f.At("prefix").Optional(from.Prefix, validation.IsRelaxedEnvVarName)
	if from.ConfigMapRef != nil {
		f.At("configMapRef", "name").Required(from.ConfigMapRef.Name, objectName)
	}
	if from.SecretRef != nil {
		f.At("secretRef", "name").Required(from.SecretRef.Name, objectName)
	}
}

func validateFieldRef(f check.Field, ref *corev1.ObjectFieldSelector, allowed []string) {
	if !f.At("fieldPath").Require(ref.FieldPath != "") {
		return
	}
	entry := entryField.FindStringSubmatch(ref.FieldPath)
	switch {
	case ref.APIVersion != "v1":
		f.At("fieldPath").Invalid(ref.FieldPath, "unsupported pod version: "+ref.APIVersion)
	case entry != nil && entry[1] == "annotations":
		f.Is(strings.ToLower(entry[2]), check.LabelKey)
	case entry != nil:
		f.Is(entry[2], check.LabelKey)
	default:
		f.At("fieldPath").Enum(ref.FieldPath, allowed...)
	}
}

func validateResourceRef(f check.Field, ref *corev1.ResourceFieldSelector) {
	if !f.At("resource").Require(ref.Resource != "") {
		return
	}
	side, name, _ := strings.Cut(ref.Resource, ".")
	if hugePages := (side == "limits" || side == "requests") && strings.HasPrefix(name, corev1.ResourceHugePagesPrefix); !hugePages {
		f.At("resource").Enum(ref.Resource,
			"limits.cpu", "limits.memory", "limits.ephemeral-storage", "requests.cpu", "requests.memory", "requests.ephemeral-storage")
	}
	divisors := []string{"1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"}
	if name == "cpu" {
		divisors = []string{"1m", "1"}
	}
	f.At("divisor").Want(ref.Divisor.IsZero() || slices.Contains(divisors, ref.Divisor.String()), ref.Resource,
		"the divisor of this resource must be one of "+strings.Join(divisors, ", "))
}
