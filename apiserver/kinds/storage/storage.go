// Package storage declares the kinds of the storage.k8s.io API group. Those of CSI are stored for the
// charts that bring them; nodes mount no CSI volumes.
package storage

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(storagev1.SchemeGroupVersion, storagev1.AddToScheme)
	registry.Add(v, classKind)
	registry.Add(v, attributesClassKind)
	registry.Add(v, attachmentKind)
	registry.Add(v, driverKind)
	registry.Add(v, nodeKind)
	registry.Add(v, capacityKind)
}

// IsDefault reports whether a class is marked as the one for claims that name none.
func IsDefault(class *storagev1.StorageClass) bool {
	return class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" || class.Annotations["storageclass.beta.kubernetes.io/is-default-class"] == "true"
}

func provisionerName(name string) []string { return check.LabelKey(strings.ToLower(name)) }

var classKind = registry.Kind[*storagev1.StorageClass]{
	Resource:      "storageclasses",
	ShortNames:    []string{"sc"},
	ClusterScoped: true,
	ReturnDeleted: true,
	Default: func(class *storagev1.StorageClass) {
		registry.DefaultPtr(&class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
		registry.DefaultPtr(&class.VolumeBindingMode, storagev1.VolumeBindingImmediate)
	},
	Validate: func(f check.Field, class *storagev1.StorageClass) {
		f.At("provisioner").Required(class.Provisioner, provisionerName)
		validateTopologies(f.At("allowedTopologies"), class.AllowedTopologies)
		f.At("reclaimPolicy").OptionalEnum(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRetain)
		f.At("volumeBindingMode").OptionalEnum(class.VolumeBindingMode, storagev1.VolumeBindingImmediate, storagev1.VolumeBindingWaitForFirstConsumer)
	},
	ValidateUpdate: func(f check.Field, class, old *storagev1.StorageClass) {
		const detail = "may not be changed in an update"
		f.At("parameters").Forbid(!equality.Semantic.DeepEqual(class.Parameters, old.Parameters), detail)
		f.At("provisioner").Forbid(class.Provisioner != old.Provisioner, detail)
		f.At("reclaimPolicy").Forbid(*class.ReclaimPolicy != *old.ReclaimPolicy, detail)
		f.At("volumeBindingMode").Immutable(class.VolumeBindingMode, old.VolumeBindingMode)
	},
	Row: func(class *storagev1.StorageClass) table.Row {
		shown := class.ObjectMeta
		if IsDefault(class) {
			shown.Name += " (default)"
		}
		return table.Row{
			table.Name(&shown), table.Text("Provisioner", class.Provisioner), table.Optional("ReclaimPolicy", class.ReclaimPolicy),
			table.Optional("VolumeBindingMode", class.VolumeBindingMode), table.Bool("AllowVolumeExpansion", ptr.Deref(class.AllowVolumeExpansion, false)), table.Age(class),
		}
	},
}

func validateTopologies(f check.Field, terms []corev1.TopologySelectorTerm) {
	// A term without expressions counts as a repeat of no constraint at all.
	seen := sets.New("[]")
	f.Each(terms, func(f check.Field, term *corev1.TopologySelectorTerm) {
		f, keys := f.At("matchLabelExpressions"), sets.New[string]()
		f.Unique(seen, fmt.Sprint(term.MatchLabelExpressions))
		f.Each(term.MatchLabelExpressions, func(f check.Field, r *corev1.TopologySelectorLabelRequirement) {
			f.At("key").Is(r.Key, check.LabelKey)
			f.At("key").Unique(keys, r.Key)
			f.At("values").Require(len(r.Values) > 0)
			f.At("values").Distinct(r.Values)
		})
	})
}

var attributesClassKind = registry.Kind[*storagev1.VolumeAttributesClass]{
	Resource:      "volumeattributesclasses",
	ShortNames:    []string{"vac"},
	ClusterScoped: true,
	ReturnDeleted: true,
	Validate: func(f check.Field, class *storagev1.VolumeAttributesClass) {
		f.At("driverName").Required(class.DriverName, provisionerName)
		f.At("parameters").Require(len(class.Parameters) > 0)
	},
	ValidateUpdate: func(f check.Field, class, old *storagev1.VolumeAttributesClass) {
		f.At("driverName").Immutable(class.DriverName, old.DriverName)
		f.At("parameters").Immutable(class.Parameters, old.Parameters)
	},
	Row: func(class *storagev1.VolumeAttributesClass) table.Row {
		return table.Row{table.Name(class), table.Text("DriverName", class.DriverName), table.Age(class)}
	},
}
