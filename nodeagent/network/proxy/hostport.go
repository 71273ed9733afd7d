package proxy

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/network/nft"
)

const hostPortKind = "hostport"

// HostPort leads a port of the host to a port of a pod.
type HostPort struct {
	Protocol      corev1.Protocol
	HostIP        netip.Addr
	HostPort      uint16
	ContainerPort uint16
}

// port names itself with all its fields, so that the next agent can read it back from the chain's name
// and keep it open before it has heard of the pod.
func (h HostPort) port(link string, pod netip.Addr) (port, error) {
	protocol, addr := cmp.Or(h.Protocol, corev1.ProtocolTCP), cmp.Or(h.HostIP, anyAddress)
	switch {
	case nft.ProtocolNumbers[protocol] == 0:
		return port{}, fmt.Errorf("hostPort %d has the unknown protocol %q", h.HostPort, protocol)
	case h.HostPort == 0 || h.ContainerPort == 0:
		return port{}, fmt.Errorf("hostPort %d and containerPort %d must both be above 0", h.HostPort, h.ContainerPort)
	case !addr.Is4() || addr != anyAddress && !addr.IsGlobalUnicast() && !addr.IsLoopback():
		return port{}, fmt.Errorf("hostIP %s is not supported: use an IPv4 address of the node", addr)
	case addr.IsLoopback() && protocol == corev1.ProtocolSCTP:
		return port{}, fmt.Errorf("hostPort %d cannot serve SCTP on loopback", h.HostPort)
	}
	return port{
		Name:      fmt.Sprintf("%s/%s/%s/%d/%d", link, protocol, addr, h.HostPort, h.ContainerPort),
		Protocol:  protocol,
		Frontends: map[frontend]door{{protocol, netip.AddrPortFrom(addr, h.HostPort)}: hostPort},
		Endpoints: []endpoint{{Addr: netip.AddrPortFrom(pod, h.ContainerPort), Ready: true, Local: true}},
	}, nil
}

func parseHostPortChain(name string) (link string, h HostPort, ok bool) {
	fields := strings.Split(name, "/")
	if len(fields) != 6 || fields[0] != hostPortKind {
		return "", h, false
	}
	host, hostErr := netip.ParseAddrPort(fields[3] + ":" + fields[4])
	target, targetErr := strconv.ParseUint(fields[5], 10, 16)
	h = HostPort{Protocol: corev1.Protocol(fields[2]), HostIP: host.Addr(), HostPort: host.Port(), ContainerPort: uint16(target)}
	return fields[1], h, hostErr == nil && targetErr == nil
}
