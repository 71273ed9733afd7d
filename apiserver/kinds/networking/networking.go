// Package networking declares the kinds of the networking.k8s.io API group.
package networking

import (
	"errors"
	"net/netip"
	"path"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/core"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// DefaultServiceCIDR is the name of the one ServiceCIDR, which shows the cluster's Service range.
const DefaultServiceCIDR = "kubernetes"

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(networkingv1.SchemeGroupVersion, networkingv1.AddToScheme)
	registry.Add(v, ingressKind)
	registry.Add(v, ingressClassKind)
	registry.Add(v, policyKind)
	registry.Add(v, addressKind)
	registry.Add(v, serviceCIDRKind)
}

var addressKind = registry.Kind[*networkingv1.IPAddress]{
	Resource:      "ipaddresses",
	ShortNames:    []string{"ip"},
	ClusterScoped: true,
	Name: func(name string, _ bool) []string {
		if addr, err := netip.ParseAddr(name); err != nil || addr.String() != name {
			return []string{"must be an IP address in canonical form"}
		}
		return nil
	},
	Validate: func(f check.Field, ip *networkingv1.IPAddress) {
		if f = f.At("spec", "parentRef"); f.Require(ip.Spec.ParentRef != nil) {
			f.At("group").Optional(ip.Spec.ParentRef.Group, check.Subdomain)
			f.At("namespace").Optional(ip.Spec.ParentRef.Namespace, check.PathSegment)
			f.At("resource").Required(ip.Spec.ParentRef.Resource, check.PathSegment)
			f.At("name").Required(ip.Spec.ParentRef.Name, check.PathSegment)
		}
	},
	ValidateUpdate: func(f check.Field, ip, old *networkingv1.IPAddress) {
		f.At("spec", "parentRef").Immutable(ip.Spec.ParentRef, old.Spec.ParentRef)
		f.At("metadata", "labels").Key(networkingv1.LabelManagedBy).Forbid(ofService(ip) != ofService(old), "says whether a Service holds the address")
	},
	// The object is a Service's claim to its address. Without it, the address could be given again.
	AllowDelete: func(ip *networkingv1.IPAddress) error {
		if ofService(ip) {
			return errors.New("the address goes when its Service does")
		}
		return nil
	},
	ValidateCreate: func(f check.Field, ip *networkingv1.IPAddress) {
		f.At("metadata", "labels").Key(networkingv1.LabelManagedBy).Forbid(ofService(ip), "is reserved for the addresses of Services")
	},
	Row: func(ip *networkingv1.IPAddress) table.Row {
		var parent string
		if ref := ip.Spec.ParentRef; ref != nil {
			parent = path.Join(strings.TrimSuffix(ref.Resource+"."+ref.Group, "."), ref.Namespace, ref.Name)
		}
		return table.Row{table.Name(ip), table.OrNone("ParentRef", parent)}
	},
}

func ofService(ip *networkingv1.IPAddress) bool {
	return ip.Labels[networkingv1.LabelManagedBy] == core.IPAllocator
}

var serviceCIDRKind = registry.Kind[*networkingv1.ServiceCIDR]{
	Resource:       "servicecidrs",
	ClusterScoped:  true,
	StatusOnCreate: true,
	Validate: func(f check.Field, cidr *networkingv1.ServiceCIDR) {
		f.At("metadata", "name").Forbid(cidr.Name != DefaultServiceCIDR, "a cluster has one Service range, which is set with --service-cidr when it is created")
	},
	ValidateUpdate: func(f check.Field, cidr, old *networkingv1.ServiceCIDR) {
		f.At("spec", "cidrs").Immutable(cidr.Spec.CIDRs, old.Spec.CIDRs)
	},
	Row: func(cidr *networkingv1.ServiceCIDR) table.Row {
		return table.Row{table.Name(cidr), table.List("CIDRs", cidr.Spec.CIDRs), table.Age(cidr)}
	},
}
