package storage

import (
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var attachmentKind = registry.Kind[*storagev1.VolumeAttachment]{
	Resource:          "volumeattachments",
	ClusterScoped:     true,
	ReturnDeleted:     true,
	ConditionalUpdate: true,
	Validate: func(f check.Field, a *storagev1.VolumeAttachment) {
		f.At("spec", "attacher").Required(a.Spec.Attacher, check.DriverName)
		if name := a.Spec.Source.PersistentVolumeName; name != nil {
			f.At("spec", "source", "persistentVolumeName").Required(*name, check.Subdomain)
		}
		f.At("spec", "nodeName").Is(a.Spec.NodeName, check.Subdomain)
		f.At("spec", "source").OneMember(&a.Spec.Source, "source")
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
		f.At("spec", "fsGroupPolicy").OptionalEnum(driver.Spec.FSGroupPolicy, storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, storagev1.FileFSGroupPolicy, storagev1.NoneFSGroupPolicy)
		audiences := sets.New[string]()
		f.At("spec", "tokenRequests").Each(driver.Spec.TokenRequests, func(f check.Field, request *storagev1.TokenRequest) {
			f.At("audience").Unique(audiences, request.Audience)
			f.At("expirationSeconds").Between(request.ExpirationSeconds, 600, 1<<32)
		})
		for _, mode := range driver.Spec.VolumeLifecycleModes {
			f.At("spec", "volumeLifecycleModes").Enum(mode, storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral)
		}
	},
	ValidateUpdate: func(f check.Field, driver, old *storagev1.CSIDriver) {
		f.At("spec", "attachRequired").Immutable(driver.Spec.AttachRequired, old.Spec.AttachRequired)
		f.At("spec", "volumeLifecycleModes").Immutable(driver.Spec.VolumeLifecycleModes, old.Spec.VolumeLifecycleModes)
	},
	PrepareUpdate: func(driver, old *storagev1.CSIDriver) {
		if !equality.Semantic.DeepEqual(driver.Spec, old.Spec) {
			driver.Generation++
		}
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
		names := sets.New[string]()
		f.At("spec", "drivers").Each(node.Spec.Drivers, func(f check.Field, driver *storagev1.CSINodeDriver) {
			f.At("name").Required(driver.Name, check.DriverName)
			f.At("name").Unique(names, driver.Name)
			f.At("nodeID").Require(driver.NodeID != "")
			f.At("nodeID").MaxBytes(len(driver.NodeID), 256)
			keys := sets.New[string]()
			for _, key := range driver.TopologyKeys {
				f.Is(key, check.LabelKey)
				f.Unique(keys, key)
			}
			if driver.Allocatable != nil {
				f.At("allocatable", "count").AtLeast(driver.Allocatable.Count, 0)
			}
		})
	},
	ValidateUpdate: func(f check.Field, node, old *storagev1.CSINode) {
		for _, now := range node.Spec.Drivers {
			for _, before := range old.Spec.Drivers {
				f.At("spec", "drivers").Want(now.Name != before.Name || (now.NodeID == before.NodeID && slices.Equal(now.TopologyKeys, before.TopologyKeys)), now, "field is immutable")
			}
		}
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
