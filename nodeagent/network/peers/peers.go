// Package peers leads pod traffic to the other nodes: by a plain route to one on the same segment, and
// through a VXLAN tunnel to any other.
package peers

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
)

// A Peer is a node, as far as routing goes.
type Peer struct {
	Addr    netip.Addr
	PodCIDR netip.Prefix
	// Tunnel rules out a plain route.
	Tunnel bool
}

// Of returns a node's place in the network. It is the zero value until the node has both an address and
// a range. A node reports its own address, so one that could not be a host's is passed over.
func Of(node *corev1.Node, pods netip.Prefix) Peer {
	podCIDR, _ := netip.ParsePrefix(node.Spec.PodCIDR)
	for _, address := range node.Status.Addresses {
		addr, _ := netip.ParseAddr(address.Address)
		if address.Type == corev1.NodeInternalIP && addr.Is4() && addr.IsGlobalUnicast() && !pods.Contains(addr) &&
			pods.Contains(podCIDR.Addr()) && podCIDR.Bits() >= pods.Bits() {
			return Peer{Addr: addr, PodCIDR: podCIDR.Masked(), Tunnel: node.Labels[cluster.TunnelLabel] == "true"}
		}
	}
	return Peer{}
}

// Route makes the host's routes to other nodes exactly those to peers. A host that needs no tunnel has none.
func Route(self Peer, uplink netlink.LinkAttrs, peers []Peer) error {
	// There is a question for each peer, and the library would open a socket for each question.
	kernel, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("looking up routes: %w", err)
	}
	defer kernel.Close()
	segments := segments{kernel, map[int]bool{}}
	var routes []netlink.Route
	var far []Peer
	for _, peer := range peers {
		if link, near := segments.linkTo(peer.Addr); near && !self.Tunnel && !peer.Tunnel {
			routes = append(routes, netlink.Route{LinkIndex: link, Dst: hostnet.IPNet(peer.PodCIDR), Gw: peer.Addr.AsSlice(), Src: self.Addr.AsSlice()})
		} else {
			far = append(far, peer)
		}
	}
	tunnelled, err := ensureTunnel(self, uplink, far)
	return errors.Join(err, replaceRoutes(append(routes, tunnelled...)))
}

// segments are the networks that the host is directly on.
type segments struct {
	kernel *netlink.Handle
	// ethernet holds the links that have been looked at.
	ethernet map[int]bool
}

// linkTo reports whether an address is on one of the host's own segments, and on which link.
func (s segments) linkTo(addr netip.Addr) (index int, near bool) {
	found, err := s.kernel.RouteGet(addr.AsSlice())
	if err != nil || len(found) == 0 || found[0].Gw != nil {
		return 0, false
	}
	index = found[0].LinkIndex
	if _, known := s.ethernet[index]; !known {
		// A link without neighbours, such as a VPN's, carries only the addresses that it was told of.
		link, err := s.kernel.LinkByIndex(index)
		s.ethernet[index] = err == nil && link.Attrs().EncapType == "ether"
	}
	return index, s.ethernet[index]
}

func replaceRoutes(want []netlink.Route) error {
	have, err := hostnet.Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Protocol: hostnet.RouteProtocol}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	// Of Wherry's routes, only those to other nodes have a gateway.
	stale := map[netip.Prefix]netlink.Route{}
	for _, route := range slices.DeleteFunc(have, func(r netlink.Route) bool { return r.Gw == nil }) {
		stale[hostnet.Prefix(route.Dst)] = route
	}
	var failure error
	for _, route := range want {
		old, exists := stale[hostnet.Prefix(route.Dst)]
		delete(stale, hostnet.Prefix(route.Dst))
		if route.Protocol = hostnet.RouteProtocol; !exists || old.LinkIndex != route.LinkIndex || !old.Gw.Equal(route.Gw) || !old.Src.Equal(route.Src) {
			failure = cmp.Or(failure, describe("adding", route, netlink.RouteReplace(&route)))
		}
	}
	for _, route := range stale {
		failure = cmp.Or(failure, describe("removing", route, netlink.RouteDel(&route)))
	}
	return failure
}

func describe(doing string, route netlink.Route, err error) error {
	if err != nil {
		return fmt.Errorf("%s the route to %s: %w", doing, route.Dst, err)
	}
	return nil
}
