package core

import (
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var configMapKind = registry.Kind[*corev1.ConfigMap]{
	Resource:   "configmaps",
	ShortNames: []string{"cm"},
	Validate: func(f check.Field, c *corev1.ConfigMap) {
		size := validateData(f.At("data"), c.Data) + validateData(f.At("binaryData"), c.BinaryData)
		f.At("data").MaxBytes(size, corev1.MaxSecretSize)
		for key := range c.Data {
			_, twice := c.BinaryData[key]
			f.At("data").Key(key).Want(!twice, key, "duplicate of key present in binaryData")
		}
	},
	ValidateUpdate: func(f check.Field, c, old *corev1.ConfigMap) {
		if ptr.Deref(old.Immutable, false) {
			frozen(f.At("immutable"), c.Immutable, old.Immutable)
			frozen(f.At("data"), c.Data, old.Data)
			frozen(f.At("binaryData"), c.BinaryData, old.BinaryData)
		}
	},
	Row: func(c *corev1.ConfigMap) table.Row {
		return table.Row{table.Name(c), table.Number("Data", len(c.Data)+len(c.BinaryData)), table.Age(c)}
	},
}

var secretKind = registry.Kind[*corev1.Secret]{
	Resource: "secrets",
	Default: func(s *corev1.Secret) {
		registry.Default(&s.Type, corev1.SecretTypeOpaque)
		for key, text := range s.StringData {
			if s.Data == nil {
				s.Data = map[string][]byte{}
			}
			s.Data[key] = []byte(text)
		}
		s.StringData = nil
	},
	Validate: func(f check.Field, s *corev1.Secret) {
		f.At("data").MaxBytes(validateData(f.At("data"), s.Data), corev1.MaxSecretSize)
		validateSecretType(f, s)
	},
	ValidateUpdate: func(f check.Field, s, old *corev1.Secret) {
		f.At("type").Immutable(s.Type, old.Type)
		if ptr.Deref(old.Immutable, false) {
			frozen(f.At("immutable"), s.Immutable, old.Immutable)
			frozen(f.At("data"), s.Data, old.Data)
		}
	},
	Fields: func(s *corev1.Secret) fields.Set { return fields.Set{"type": string(s.Type)} },
	Row: func(s *corev1.Secret) table.Row {
		return table.Row{table.Name(s), table.Text("Type", s.Type), table.Number("Data", len(s.Data)), table.Age(s)}
	},
}

var serviceAccountKind = registry.Kind[*corev1.ServiceAccount]{
	Resource:      "serviceaccounts",
	ShortNames:    []string{"sa"},
	ReturnDeleted: true,
	Row: func(sa *corev1.ServiceAccount) table.Row {
		return table.Row{table.Name(sa), table.Number("Secrets", len(sa.Secrets)), table.Age(sa)}
	},
}

// validateData checks the keys of a map, which become file names, and returns the size of its values.
func validateData[V string | []byte](f check.Field, data map[string]V) (size int) {
	for key, value := range data {
		f.Key(key).Is(key, validation.IsConfigMapKey)
		size += len(value)
	}
	return size
}

// frozen is Immutable without quoting the value, which may be a secret.
func frozen[T any](f check.Field, value, old T) {
	f.Forbid(!equality.Semantic.DeepEqual(value, old), "field is immutable when `immutable` is set")
}

func validateSecretType(f check.Field, s *corev1.Secret) {
	has := func(key string) bool { _, ok := s.Data[key]; return ok }
	need := func(key string) bool { return f.At("data").Key(key).Require(has(key)) }
	needJSON := func(key string) {
		if need(key) {
			var object map[string]json.RawMessage
			f.At("data").Key(key).Want(json.Unmarshal(s.Data[key], &object) == nil, "<secret contents redacted>", "must be a JSON object")
		}
	}
	switch s.Type {
	case corev1.SecretTypeServiceAccountToken:
		f.At("metadata", "annotations").Key(corev1.ServiceAccountNameKey).Require(s.Annotations[corev1.ServiceAccountNameKey] != "")
	case corev1.SecretTypeDockercfg:
		needJSON(corev1.DockerConfigKey)
	case corev1.SecretTypeDockerConfigJson:
		needJSON(corev1.DockerConfigJsonKey)
	case corev1.SecretTypeBasicAuth:
		if !has(corev1.BasicAuthUsernameKey) && !has(corev1.BasicAuthPasswordKey) {
			need(corev1.BasicAuthUsernameKey)
			need(corev1.BasicAuthPasswordKey)
		}
	case corev1.SecretTypeSSHAuth:
		f.At("data").Key(corev1.SSHAuthPrivateKey).Require(len(s.Data[corev1.SSHAuthPrivateKey]) > 0)
	case corev1.SecretTypeTLS:
		need(corev1.TLSCertKey)
		need(corev1.TLSPrivateKeyKey)
	}
}
