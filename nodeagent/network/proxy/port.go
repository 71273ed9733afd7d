package proxy

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
)

// otherProxyLabel hands a Service to another proxy.
const otherProxyLabel = "service.kubernetes.io/service-proxy-name"

var anyAddress = netip.IPv4Unspecified()

// A frontend is where clients connect. With anyAddress it covers the host's addresses, apart from loopback.
type frontend struct {
	Protocol corev1.Protocol
	Addr     netip.AddrPort
}

func (f frontend) String() string {
	if f.Addr.Addr() == anyAddress {
		return fmt.Sprintf("port %d/%s", f.Addr.Port(), f.Protocol)
	}
	return fmt.Sprintf("%s/%s", f.Addr, f.Protocol)
}

// A door is the way in that a frontend offers, which decides the policies that apply.
type door int

const (
	clusterIP door = iota
	external       // a node port or an external IP
	loadBalancer
	hostPort
)

// A port is all that the rules must know about one port of a Service, or one host port of a pod.
type port struct {
	// Name is unique, and names the port's chains.
	Name      string
	Protocol  corev1.Protocol
	Frontends map[frontend]door
	Endpoints []endpoint

	InternalLocal, ExternalLocal bool
	Affinity                     time.Duration
	// Restricted limits the load balancer to SourceRanges, even if none of them is IPv4.
	Restricted   bool
	SourceRanges []netip.Prefix
}

// An endpoint is serving. If it is not ready it is terminating, and is used only when no other is left.
type endpoint struct {
	Addr         netip.AddrPort
	Ready, Local bool
	// ForNode and ForZone are what the endpoint's hints say of this node.
	ForNode, ForZone hint
}

type hint int8

const (
	unhinted hint = iota
	forOthers
	forUs
)

func hintOf[T comparable](hints []T, us T) hint {
	switch {
	case len(hints) == 0:
		return unhinted
	case slices.Contains(hints, us):
		return forUs
	}
	return forOthers
}

// A place is where in the cluster a proxy is.
type place struct{ node, zone string }

// preferred carries out a Service's trafficDistribution. Hints count only while every ready endpoint has them, since
// otherwise they are on their way in or out, and would load a few endpoints with everything.
func (p port) preferred() []netip.AddrPort {
	for _, kind := range []func(endpoint) hint{func(e endpoint) hint { return e.ForNode }, func(e endpoint) hint { return e.ForZone }} {
		byHint := map[hint][]netip.AddrPort{}
		for _, e := range p.Endpoints {
			if e.Ready {
				byHint[kind(e)] = append(byHint[kind(e)], e.Addr)
			}
		}
		if len(byHint[unhinted]) == 0 && len(byHint[forUs]) > 0 {
			return byHint[forUs]
		}
	}
	return nil
}

// usable returns the endpoints that get new connections, among all or among this node's.
func (p port) usable(localOnly bool) []netip.AddrPort {
	if near := p.preferred(); len(near) > 0 && !localOnly {
		return near
	}
	var ready, terminating []netip.AddrPort
	for _, e := range p.Endpoints {
		switch {
		case localOnly && !e.Local:
		case e.Ready:
			ready = append(ready, e.Addr)
		default:
			terminating = append(terminating, e.Addr)
		}
	}
	if len(ready) > 0 {
		return ready
	}
	return terminating
}

// servicePorts reads a Service. It gives nothing for one that has no cluster IP.
func servicePorts(service *corev1.Service, endpointSlices []*discoveryv1.EndpointSlice, here place, host netip.Addr) []port {
	spec := service.Spec
	address, ok := parseIPv4(spec.ClusterIP)
	if _, foreign := service.Labels[otherProxyLabel]; foreign || !ok {
		return nil
	}
	common := port{
		InternalLocal: ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
		Affinity:      affinity(spec),
	}
	common.SourceRanges, common.Restricted = sourceRanges(service)

	var ports []port
	for _, declared := range spec.Ports {
		p := common
		p.Protocol = cmp.Or(declared.Protocol, corev1.ProtocolTCP)
		p.Name = strings.Join([]string{service.Namespace, service.Name, strings.ToLower(string(p.Protocol)), strconv.Itoa(int(declared.Port))}, "/")
		p.Endpoints = endpointsOf(endpointSlices, declared.Name, p.Protocol, here)
		p.Frontends = map[frontend]door{}
		open := func(addr netip.Addr, number int32, d door) {
			p.Frontends[frontend{p.Protocol, netip.AddrPortFrom(addr, uint16(number))}] = d
		}
		if declared.NodePort != 0 {
			open(host, declared.NodePort, external)
		}
		if isBalancedByNodes(service) {
			open(host, declared.Port, loadBalancer)
		}
		for _, text := range spec.ExternalIPs {
			if addr, ok := parseIPv4(text); ok {
				open(addr, declared.Port, external)
			}
		}
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			// Traffic for a balancer in Proxy mode must really go to it.
			addr, ok := parseIPv4(ingress.IP)
			if ok && spec.Type == corev1.ServiceTypeLoadBalancer && ptr.Deref(ingress.IPMode, "") != corev1.LoadBalancerIPModeProxy {
				open(addr, declared.Port, loadBalancer)
			}
		}
		open(address, declared.Port, clusterIP)
		ports = append(ports, p)
	}
	return ports
}

func isBalancedByNodes(service *corev1.Service) bool {
	return service.Spec.Type == corev1.ServiceTypeLoadBalancer && meta.FindStatusCondition(service.Status.Conditions, cluster.LoadBalancerCondition) != nil
}

func affinity(spec corev1.ServiceSpec) time.Duration {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if config := spec.SessionAffinityConfig; config != nil && config.ClientIP != nil {
		seconds = ptr.Deref(config.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(seconds) * time.Second
}

func sourceRanges(service *corev1.Service) (ranges []netip.Prefix, restricted bool) {
	texts := service.Spec.LoadBalancerSourceRanges
	if annotation := strings.TrimSpace(service.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]); len(texts) == 0 && annotation != "" {
		texts = strings.Split(annotation, ",")
	}
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil && prefix.Addr().Is4() {
			ranges = append(ranges, prefix)
		}
	}
	return ranges, len(texts) > 0
}

// Targets returns where new connections to a TCP port of a Service go.
func Targets(endpointSlices []*discoveryv1.EndpointSlice, portName string) []netip.AddrPort {
	return port{Endpoints: endpointsOf(endpointSlices, portName, corev1.ProtocolTCP, place{})}.usable(false)
}

// endpointsOf returns the serving endpoints of one port, in order. An endpoint may be in two slices while it moves.
func endpointsOf(endpointSlices []*discoveryv1.EndpointSlice, portName string, protocol corev1.Protocol, here place) []endpoint {
	found := map[netip.AddrPort]endpoint{}
	for _, slice := range endpointSlices {
		i := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool {
			return p.Port != nil && ptr.Deref(p.Name, "") == portName && ptr.Deref(p.Protocol, corev1.ProtocolTCP) == protocol
		})
		if i < 0 || slice.AddressType != discoveryv1.AddressTypeIPv4 {
			continue
		}
		for _, e := range slice.Endpoints {
			ready := ptr.Deref(e.Conditions.Ready, true)
			draining := ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false)
			if len(e.Addresses) == 0 || !ready && !draining {
				continue
			}
			if addr, ok := parseIPv4(e.Addresses[0]); ok {
				target := netip.AddrPortFrom(addr, uint16(*slice.Ports[i].Port))
				local := ptr.Deref(e.NodeName, "") == here.node
				hints := ptr.Deref(e.Hints, discoveryv1.EndpointHints{})
				found[target] = endpoint{
					Addr: target, Ready: ready || found[target].Ready, Local: local || found[target].Local,
					ForNode: max(hintOf(hints.ForNodes, discoveryv1.ForNode{Name: here.node}), found[target].ForNode),
					ForZone: max(hintOf(hints.ForZones, discoveryv1.ForZone{Name: here.zone}), found[target].ForZone),
				}
			}
		}
	}
	return slices.SortedFunc(maps.Values(found), func(a, b endpoint) int { return a.Addr.Compare(b.Addr) })
}

// parseIPv4 accepts only addresses that a packet can be forwarded to: no loopback, link-local or multicast ones.
func parseIPv4(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	return addr, err == nil && addr.Is4() && addr.IsGlobalUnicast()
}
