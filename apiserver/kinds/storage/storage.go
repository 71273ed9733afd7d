// Package storage declares the kinds of the storage.k8s.io API group. Those of CSI are stored for the
// charts that bring them; nodes mount no CSI volumes.
package storage

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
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

func driverName(name string) []string { return check.LabelKey(strings.ToLower(name)) }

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
		f.At("provisioner").Required(class.Provisioner, driverName)
		check.OptionalEnum(f.At("reclaimPolicy"), class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRetain)
		check.OptionalEnum(f.At("volumeBindingMode"), class.VolumeBindingMode, storagev1.VolumeBindingImmediate, storagev1.VolumeBindingWaitForFirstConsumer)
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

var attributesClassKind = registry.Kind[*storagev1.VolumeAttributesClass]{
	Resource:      "volumeattributesclasses",
	ShortNames:    []string{"vac"},
	ClusterScoped: true,
	ReturnDeleted: true,
	Validate: func(f check.Field, class *storagev1.VolumeAttributesClass) {
		f.At("driverName").Required(class.DriverName, driverName)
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

var attachmentKind = registry.Kind[*storagev1.VolumeAttachment]{
	Resource:          "volumeattachments",
	ClusterScoped:     true,
	ReturnDeleted:     true,
	ConditionalUpdate: true,
	Validate: func(f check.Field, a *storagev1.VolumeAttachment) {
		f.At("spec", "attacher").Require(a.Spec.Attacher != "")
		f.At("spec", "nodeName").Is(a.Spec.NodeName, check.Subdomain)
		check.OneMember(f.At("spec", "source"), &a.Spec.Source, "source")
	},
	ValidateUpdate: func(f check.Field, a, old *storagev1.VolumeAttachment) { f.At("spec").Immutable(a.Spec, old.Spec) },
	Row: func(a *storagev1.VolumeAttachment) table.Row {
		return table.Row{
			table.Name(a), table.Text("Attacher", a.Spec.Attacher), table.Text("PV", ptr.Deref(a.Spec.Source.PersistentVolumeName, "")),
			table.Text("Node", a.Spec.NodeName), table.Bool("Attached", a.Status.Attached), table.Age(a),
		}
	},
}

var driverKind = registry.Kind[*storagev1.CSIDriver]{
	Resource:          "csidrivers",
	ClusterScoped:     true,
	ReturnDeleted:     true,
	ConditionalUpdate: true,
	Default: func(driver *storagev1.CSIDriver) {
		spec := &driver.Spec
		registry.DefaultPtr(&spec.AttachRequired, true)
		registry.DefaultPtr(&spec.FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy)
		for _, option := range []**bool{&spec.PodInfoOnMount, &spec.StorageCapacity, &spec.RequiresRepublish, &spec.SELinuxMount} {
			registry.DefaultPtr(option, false)
		}
		if len(spec.VolumeLifecycleModes) == 0 {
			spec.VolumeLifecycleModes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}
		}
	},
	Validate: func(f check.Field, driver *storagev1.CSIDriver) {
		check.OptionalEnum(f.At("spec", "fsGroupPolicy"), driver.Spec.FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, storagev1.FileFSGroupPolicy, storagev1.NoneFSGroupPolicy)
		for _, mode := range driver.Spec.VolumeLifecycleModes {
			check.Enum(f.At("spec", "volumeLifecycleModes"), mode, storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral)
		}
	},
	ValidateUpdate: func(f check.Field, driver, old *storagev1.CSIDriver) {
		f.At("spec", "attachRequired").Immutable(driver.Spec.AttachRequired, old.Spec.AttachRequired)
		f.At("spec", "volumeLifecycleModes").Immutable(driver.Spec.VolumeLifecycleModes, old.Spec.VolumeLifecycleModes)
	},
	Warn: func(*storagev1.CSIDriver) []string { return []string{"Wherry's nodes do not mount CSI volumes"} },
	Row: func(driver *storagev1.CSIDriver) table.Row {
		spec := driver.Spec
		var audiences, modes []string
		for _, request := range spec.TokenRequests {
			audiences = append(audiences, request.Audience)
		}
		for _, mode := range spec.VolumeLifecycleModes {
			modes = append(modes, string(mode))
		}
		flag := func(name string, value *bool) table.Cell { return table.Bool(name, ptr.Deref(value, false)) }
		return table.Row{
			table.Name(driver), flag("AttachRequired", spec.AttachRequired), flag("PodInfoOnMount", spec.PodInfoOnMount), flag("StorageCapacity", spec.StorageCapacity),
			table.List("TokenRequests", audiences), flag("RequiresRepublish", spec.RequiresRepublish), table.List("Modes", modes), table.Age(driver),
		}
	},
}

var nodeKind = registry.Kind[*storagev1.CSINode]{
	Resource:          "csinodes",
	ClusterScoped:     true,
	ReturnDeleted:     true,
	ConditionalUpdate: true,
	Validate: func(f check.Field, node *storagev1.CSINode) {
		check.Each(f.At("spec", "drivers"), node.Spec.Drivers, func(f check.Field, driver *storagev1.CSINodeDriver) {
			f.At("name").Required(driver.Name, driverName)
			f.At("nodeID").Require(driver.NodeID != "")
		})
	},
	Row: func(node *storagev1.CSINode) table.Row {
		return table.Row{table.Name(node), table.Number("Drivers", len(node.Spec.Drivers)), table.Age(node)}
	},
}

var capacityKind = registry.Kind[*storagev1.CSIStorageCapacity]{
	Resource:          "csistoragecapacities",
	ConditionalUpdate: true,
	Validate: func(f check.Field, c *storagev1.CSIStorageCapacity) {
		f.At("storageClassName").Is(c.StorageClassName, check.Subdomain)
		f.At("nodeTopology").Selector(c.NodeTopology)
		if c.Capacity != nil {
			f.At("capacity").NonNegativeQuantity(*c.Capacity)
		}
	},
	ValidateUpdate: func(f check.Field, c, old *storagev1.CSIStorageCapacity) {
		f.At("storageClassName").Immutable(c.StorageClassName, old.StorageClassName)
		f.At("nodeTopology").Immutable(c.NodeTopology, old.NodeTopology)
	},
	Row: func(c *storagev1.CSIStorageCapacity) table.Row { return table.Row{table.Name(c), table.CreatedAt(c)} },
}
