package proxy

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
)

// staleFlows matches the UDP flows that lead elsewhere than the rules now allow. UDP has no end, so a
// client that keeps sending would keep such a flow for ever. It needs no history, and so also finds
// what changed while no agent ran.
type staleFlows struct {
	network   cluster.Network
	endpoints func(frontend) (_ []endpoint, served bool)
	hostAddrs map[netip.Addr]bool
}

// endpointsBehind returns where a frontend leads, if it is served.
func (p *Proxy) endpointsBehind(f frontend) (_ []endpoint, served bool) {
	for _, port := range p.served[p.claims.held[f].owner] {
		if _, ok := port.Frontends[f]; ok {
			return port.Endpoints, true
		}
	}
	return nil, false
}

func deleteStaleFlows(network cluster.Network, endpoints func(frontend) ([]endpoint, bool)) error {
	stale := staleFlows{network: network, endpoints: endpoints, hostAddrs: map[netip.Addr]bool{}}
	addrs, err := hostnet.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return fmt.Errorf("listing addresses: %w", err)
	}
	for _, a := range addrs {
		stale.hostAddrs[hostnet.Addr(a.IP)] = !a.IP.IsLoopback()
	}
	if _, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, stale); err != nil {
		return fmt.Errorf("deleting stale UDP flows (module nf_conntrack_netlink): %w", err)
	}
	return nil
}

// MatchConntrackFlow implements netlink.CustomConntrackFilter.
func (s staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	asked := netip.AddrPortFrom(hostnet.Addr(flow.Forward.DstIP), flow.Forward.DstPort)
	reached := netip.AddrPortFrom(hostnet.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
	endpoints, served := s.endpoints(frontend{corev1.ProtocolUDP, asked})
	if !served && s.hostAddrs[asked.Addr()] {
		endpoints, served = s.endpoints(frontend{corev1.ProtocolUDP, netip.AddrPortFrom(anyAddress, asked.Port())})
	}
	if served {
		return !slices.ContainsFunc(endpoints, func(e endpoint) bool { return e.Addr == reached })
	}
	return s.network.ServiceCIDR.Contains(asked.Addr()) || asked != reached && flow.Mark&ExposedMark != 0
}

func udpPorts(ports []port) []port {
	return slices.DeleteFunc(slices.Clone(ports), func(p port) bool { return p.Protocol != corev1.ProtocolUDP })
}

func udpChanged(old, now []port) bool {
	old, now = udpPorts(old), udpPorts(now)
	return len(old)+len(now) > 0 && !reflect.DeepEqual(old, now)
}
