package podlink

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
)

const ethernetMTU = 1500

var loopback = &netlink.Device{Index: 1}

// Uplink describes the link that holds the node's address. If none does, it is a nameless Ethernet.
func Uplink(nodeIP netip.Addr) netlink.LinkAttrs {
	addrs, _ := hostnet.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V4) })
	for _, addr := range addrs {
		if hostnet.Addr(addr.IP) != nodeIP || addr.LinkIndex == loopback.Index {
			continue
		}
		if link, err := netlink.LinkByIndex(addr.LinkIndex); err == nil {
			return *link.Attrs()
		}
	}
	return netlink.LinkAttrs{MTU: ethernetMTU}
}

// RouteRanges routes the cluster's ranges to loopback, so that what no pod's route or Service's rule
// claims never follows the default route, and so that a host without one can reach Services. It also
// makes the DNS address local, which lets the agent listen there though no link has it.
func RouteRanges(network cluster.Network, nodeIP netip.Addr) error {
	for _, route := range []netlink.Route{
		{Dst: hostnet.IPNet(network.PodCIDR), Scope: netlink.SCOPE_LINK},
		{Dst: hostnet.IPNet(network.ServiceCIDR), Scope: netlink.SCOPE_LINK},
		{Dst: single(network.DNSAddr()), Scope: netlink.SCOPE_HOST, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL},
	} {
		route.LinkIndex, route.Protocol, route.Src = loopback.Index, hostnet.RouteProtocol, nodeIP.AsSlice()
		err := netlink.RouteReplace(&route)
		if errors.Is(err, unix.EINVAL) {
			// The node's address is not on the host, for now or because a router translates it.
			route.Src = nil
			err = netlink.RouteReplace(&route)
		}
		if err != nil {
			return fmt.Errorf("adding the route to %s: %w", route.Dst, err)
		}
	}
	return nil
}

// MoveLocal makes an address of the pod range the host's own, in place of another. Either may be the zero value.
func MoveLocal(old, now netip.Addr) error {
	route := func(addr netip.Addr) *netlink.Route {
		return &netlink.Route{
			Dst: single(addr), LinkIndex: loopback.Index, Protocol: hostnet.RouteProtocol,
			Scope: netlink.SCOPE_HOST, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL,
		}
	}
	if old.IsValid() && old != now {
		_ = netlink.RouteDel(route(old)) // Someone else may have.
	}
	if !now.IsValid() {
		return nil
	}
	return netlink.RouteReplace(route(now))
}
