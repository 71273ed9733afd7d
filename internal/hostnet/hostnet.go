// Package hostnet reads the host's addresses and routes, to find the address by which others know
// the host and address ranges that a cluster can take without hiding anything the host can reach.
package hostnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// RouteProtocol marks the routes that Wherry makes, as `proto 87` in the output of `ip route`.
const RouteProtocol netlink.RouteProtocol = 87

// PrimaryAddress returns the host's IPv4 address on its default route or, on a host without one, its
// first address on a link that is up, preferring any other link to a Docker bridge.
func PrimaryAddress() (netip.Addr, error) {
	routes, err := Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return netip.Addr{}, fmt.Errorf("listing routes: %w", err)
	}
	// The kernel lists routes to one destination in order of preference.
	for _, route := range routes {
		if Prefix(route.Dst).Bits() > 0 || route.Type != unix.RTN_UNICAST {
			continue
		}
		if addr := sourceOf(route); addr.IsGlobalUnicast() {
			return addr, nil
		}
	}
	links, err := net.Interfaces()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("listing links: %w", err)
	}
	var onDockerBridge netip.Addr
	for _, link := range links {
		addr := firstAddress(link.Index)
		switch {
		case link.Flags&net.FlagUp == 0 || !addr.IsValid():
		case !isDockerBridge(link.Name):
			return addr, nil
		case !onDockerBridge.IsValid():
			onDockerBridge = addr
		}
	}
	if !onDockerBridge.IsValid() {
		return netip.Addr{}, errors.New("this host has no IPv4 address beyond loopback: give one of its links an address")
	}
	return onDockerBridge, nil
}

// sourceOf returns the address from which the host sends along a route.
func sourceOf(route netlink.Route) netip.Addr {
	if route.Src != nil {
		return Addr(route.Src)
	}
	index, gateway := route.LinkIndex, route.Gw
	if len(route.MultiPath) > 0 {
		index, gateway = route.MultiPath[0].LinkIndex, route.MultiPath[0].Gw
	}
	if gateway != nil {
		if found, err := netlink.RouteGet(gateway); err == nil && len(found) > 0 && Addr(found[0].Src).IsGlobalUnicast() {
			return Addr(found[0].Src)
		}
	}
	return firstAddress(index)
}

func firstAddress(linkIndex int) netip.Addr {
	addrs, _ := addresses()
	for _, a := range addrs {
		if addr := Addr(a.IP); a.LinkIndex == linkIndex && a.Scope == unix.RT_SCOPE_UNIVERSE && addr.IsGlobalUnicast() {
			return addr
		}
	}
	return netip.Addr{}
}

func addresses() ([]netlink.Addr, error) {
	return Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V4) })
}

func isDockerBridge(name string) bool {
	return name == "docker0" || name == "docker_gwbridge" || len(name) == len("br-0123456789ab") && name[:3] == "br-"
}

// Dump repeats a netlink listing that a concurrent change interrupted, since it may lack entries.
func Dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 20 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// Addr converts an address. Nil gives the zero value.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts the destination of an IPv4 route. Nil is the default route.
func Prefix(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	}
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), bits).Masked()
}

// IPNet converts a prefix for netlink.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
