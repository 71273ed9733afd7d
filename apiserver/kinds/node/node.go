// Package node declares the kinds of the node.k8s.io API group.
package node

import (
	nodev1 "k8s.io/api/node/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry) {
	registry.Add(r.AddVersion(nodev1.SchemeGroupVersion, nodev1.AddToScheme), runtimeClassKind)
}

var runtimeClassKind = registry.Kind[*nodev1.RuntimeClass]{
	Resource:          "runtimeclasses",
	ClusterScoped:     true,
	CreateOnUpdate:    true,
	ConditionalUpdate: true,
	Validate: func(f check.Field, class *nodev1.RuntimeClass) {
		f.At("handler").Is(class.Handler, check.DNSLabel)
		if class.Overhead != nil {
			podspec.ValidateResourceList(f.At("overhead", "limits"), class.Overhead.PodFixed, podspec.ContainerResourceName)
		}
		if class.Scheduling != nil {
			f.At("scheduling", "nodeSelector").Labels(class.Scheduling.NodeSelector)
			f.At("scheduling", "tolerations").Distinct(class.Scheduling.Tolerations)
			f.At("scheduling", "tolerations").Each(class.Scheduling.Tolerations, podspec.ValidateToleration)
		}
	},
	ValidateUpdate: func(f check.Field, class, old *nodev1.RuntimeClass) {
		f.At("handler").Immutable(class.Handler, old.Handler)
	},
	Row: func(class *nodev1.RuntimeClass) table.Row {
		return table.Row{table.Name(class), table.Text("Handler", class.Handler), table.Age(class)}
	},
}
