// Package cluster holds the few facts on which the server, the controllers and the node agents must
// agree, since they share no other code: address ranges, well-known names and heartbeat timing.
package cluster

import (
	"fmt"
	"net/netip"
)

// DefaultDomain is the DNS zone of a cluster that names no other.
const DefaultDomain = "cluster.local"

// NodeCIDRBits is the prefix length of the pod range that each node is given.
const NodeCIDRBits = 24

const (
	apiOffset = 1
	dnsOffset = 10
)

// Network is the addressing of a cluster. It is fixed when the cluster is created.
type Network struct {
	PodCIDR     netip.Prefix `json:"podCIDR"`
	ServiceCIDR netip.Prefix `json:"serviceCIDR"`
	Domain      string       `json:"domain"`
}

// APIAddr is the cluster IP of the Service default/kubernetes.
func (n Network) APIAddr() netip.Addr { return n.serviceAddr(apiOffset) }

// DNSAddr is the cluster IP of the Service kube-system/kube-dns, which each node's agent answers.
func (n Network) DNSAddr() netip.Addr { return n.serviceAddr(dnsOffset) }

func (n Network) serviceAddr(offset int) netip.Addr {
	addr := n.ServiceCIDR.Masked().Addr()
	for range offset {
		addr = addr.Next()
	}
	return addr
}

// Validate says why a cluster cannot run on these ranges.
func (n Network) Validate() error {
	for _, r := range []struct {
		name          string
		prefix        netip.Prefix
		widest, least int
	}{
		{"pod", n.PodCIDR, 8, NodeCIDRBits},
		{"Service", n.ServiceCIDR, 12, 28},
	} {
		switch {
		case !r.prefix.Addr().Is4():
			return fmt.Errorf("the %s range %s is not IPv4, and IPv6 is not supported", r.name, r.prefix)
		case r.prefix != r.prefix.Masked():
			return fmt.Errorf("the %s range %s has host bits set: did you mean %s?", r.name, r.prefix, r.prefix.Masked())
		case r.prefix.Bits() < r.widest || r.prefix.Bits() > r.least:
			return fmt.Errorf("the %s range %s must be between /%d and /%d", r.name, r.prefix, r.widest, r.least)
		}
	}
	if n.PodCIDR.Overlaps(n.ServiceCIDR) {
		return fmt.Errorf("the pod range %s overlaps the Service range %s", n.PodCIDR, n.ServiceCIDR)
	}
	return nil
}
