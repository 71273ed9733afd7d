package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/nodeagent/network/firewall"
	"wherry.dev/wherry/nodeagent/network/nft"
	"wherry.dev/wherry/nodeagent/network/peers"
	"wherry.dev/wherry/nodeagent/network/podlink"
)

// AgentRuns reports whether any agent, whatever its data folder, serves this host. One that does listens for DNS
// at an address that only Wherry's routes make local.
func AgentRuns() (bool, error) {
	routes, err := hostnet.OwnRoutes()
	if err != nil {
		return false, err
	}
	proc, err := procfs.NewFS("/proc/self")
	if err != nil {
		return false, err
	}
	sockets, err := proc.NetUDP()
	for _, socket := range sockets {
		own := netip.PrefixFrom(hostnet.Addr(socket.LocalAddr), 32)
		if socket.RemPort == 0 && slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Type == unix.RTN_LOCAL && hostnet.Prefix(r.Dst) == own }) {
			return true, nil
		}
	}
	return false, err
}

// Remove takes the links, routes and rules of a stopped agent off the host. It reports what firewall.Remove does.
func Remove(ctx context.Context) (turnedForwardingOn bool, err error) {
	links, err := podlink.Load(netip.Addr{})
	if err != nil {
		return false, err
	}
	for _, name := range links.Inherited() {
		err = errors.Join(err, links.Detach(name))
	}
	if tunnel, missing := netlink.LinkByName(peers.TunnelLink); missing == nil {
		err = errors.Join(err, netlink.LinkDel(tunnel))
	}
	if err != nil {
		// The rules go last, since they guard whatever pod is still wired.
		return false, fmt.Errorf("removing links: %w", err)
	}
	turnedForwardingOn, err = firewall.Remove(ctx)
	return turnedForwardingOn, errors.Join(err, hostnet.RemoveOwnRoutes(), nft.RemoveTable())
}
