package core

import (
	"net"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var endpointsKind = registry.Kind[*corev1.Endpoints]{
	Resource:       "endpoints",
	ShortNames:     []string{"ep"},
	CreateOnUpdate: true,
	Default: func(e *corev1.Endpoints) {
		for _, subset := range e.Subsets {
			for i := range subset.Ports {
				registry.Default(&subset.Ports[i].Protocol, corev1.ProtocolTCP)
			}
		}
	},
	Validate: func(f check.Field, e *corev1.Endpoints) { f.At("subsets").Each(e.Subsets, validateSubset) },
	Row: func(e *corev1.Endpoints) table.Row {
		var targets []string
		for _, subset := range e.Subsets {
			for _, address := range subset.Addresses {
				if len(subset.Ports) == 0 {
					targets = append(targets, address.IP)
				}
				for _, port := range subset.Ports {
					targets = append(targets, net.JoinHostPort(address.IP, strconv.Itoa(int(port.Port))))
				}
			}
		}
		return table.Row{table.Name(e), table.OrNone("Endpoints", table.Abridge(targets)), table.Age(e)}
	},
}

func validateSubset(f check.Field, subset *corev1.EndpointSubset) {
	if len(subset.Addresses)+len(subset.NotReadyAddresses) == 0 {
		f.Missing("must specify `addresses` or `notReadyAddresses`")
	}
	address := func(f check.Field, address *corev1.EndpointAddress) {
		f.At("ip").RoutableIP(address.IP)
		f.At("hostname").Optional(address.Hostname, check.DNSLabel)
		if address.NodeName != nil {
			f.At("nodeName").Is(*address.NodeName, check.Subdomain)
		}
	}
	f.At("addresses").Each(subset.Addresses, address)
	f.At("notReadyAddresses").Each(subset.NotReadyAddresses, address)
	f.At("ports").Each(subset.Ports, func(f check.Field, port *corev1.EndpointPort) {
		if port.Name != "" || len(subset.Ports) > 1 {
			f.At("name").Required(port.Name, check.DNSLabel)
		}
		f.At("port").Port(port.Port)
		podspec.ValidateProtocol(f.At("protocol"), port.Protocol)
	})
}
