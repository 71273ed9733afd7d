// Package discovery declares the kinds of the discovery.k8s.io API group.
package discovery

import (
	"cmp"
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry) {
	registry.Add(r.AddVersion(discoveryv1.SchemeGroupVersion, discoveryv1.AddToScheme), sliceKind)
}

var sliceKind = registry.Kind[*discoveryv1.EndpointSlice]{
	Resource:   "endpointslices",
	Generation: true,
	Default: func(slice *discoveryv1.EndpointSlice) {
		for i := range slice.Ports {
			registry.DefaultPtr(&slice.Ports[i].Name, "")
			registry.DefaultPtr(&slice.Ports[i].Protocol, corev1.ProtocolTCP)
		}
	},
	// Labels say which Service a slice belongs to.
	PrepareUpdate: func(slice, old *discoveryv1.EndpointSlice) {
		if !maps.Equal(slice.Labels, old.Labels) {
			slice.Generation = old.Generation + 1
		}
	},
	Validate: validateSlice,
	ValidateUpdate: func(f check.Field, slice, old *discoveryv1.EndpointSlice) {
		f.At("addressType").Immutable(slice.AddressType, old.AddressType)
	},
	Row: func(slice *discoveryv1.EndpointSlice) table.Row {
		var ports, addresses []string
		for _, port := range slice.Ports {
			if port.Port != nil {
				ports = append(ports, strconv.Itoa(int(*port.Port)))
			} else {
				ports = append(ports, cmp.Or(*port.Name, "*"))
			}
		}
		for _, endpoint := range slice.Endpoints {
			addresses = append(addresses, endpoint.Addresses...)
		}
		return table.Row{
			table.Name(slice), table.Text("AddressType", slice.AddressType), table.Text("Ports", cmp.Or(table.Abridge(ports), "<unset>")),
			table.Text("Endpoints", cmp.Or(table.Abridge(addresses), "<unset>")), table.Age(slice),
		}
	},
}

func validateSlice(f check.Field, slice *discoveryv1.EndpointSlice) {
	f.At("addressType").RequiredEnum(slice.AddressType, discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6, discoveryv1.AddressTypeFQDN)
	f.At("endpoints").MaxItems(len(slice.Endpoints), 1000)
	f.At("endpoints").Each(slice.Endpoints, func(f check.Field, endpoint *discoveryv1.Endpoint) {
		f.At("addresses").Require(len(endpoint.Addresses) > 0)
		f.At("addresses").MaxItems(len(endpoint.Addresses), 100)
		f.At("addresses").Each(endpoint.Addresses, func(f check.Field, address *string) {
			switch slice.AddressType {
			case discoveryv1.AddressTypeFQDN:
				f.Add(validation.IsFullyQualifiedDomainName(f.Path(), *address)...)
			case discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6:
				addr := f.RoutableIP(*address)
				f.Want(!addr.IsValid() || addr.Is4() == (slice.AddressType == discoveryv1.AddressTypeIPv4), *address, "must be an "+string(slice.AddressType)+" address")
			}
		})
		if endpoint.Hints != nil {
			zones := sets.New[string]()
			f.At("hints", "forZones").Each(endpoint.Hints.ForZones, func(f check.Field, zone *discoveryv1.ForZone) {
				f.At("name").Is(zone.Name, check.LabelValue)
				f.At("name").Unique(zones, zone.Name)
			})
		}
		if endpoint.Hostname != nil {
			f.At("hostname").Is(*endpoint.Hostname, check.DNSLabel)
		}
		if endpoint.NodeName != nil {
			f.At("nodeName").Is(*endpoint.NodeName, check.Subdomain)
		}
	})
	f.At("ports").MaxItems(len(slice.Ports), 20000)
	names := sets.New[string]()
	f.At("ports").Each(slice.Ports, func(f check.Field, port *discoveryv1.EndpointPort) {
		f.At("name").Optional(*port.Name, check.DNSLabel)
		f.At("name").Unique(names, *port.Name)
		podspec.ValidateProtocol(f.At("protocol"), *port.Protocol)
		if port.AppProtocol != nil {
			f.At("appProtocol").Is(*port.AppProtocol, check.LabelKey)
		}
	})
}
