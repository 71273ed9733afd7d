package dns

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/network/catalog"
)

const (
	ttl           = 5 // seconds; short, because headless Services follow their pods
	schemaVersion = "1.1.0"
	reverseZone   = "in-addr.arpa."
)

// A zone makes the cluster's records from the catalog, for each question anew.
type zone struct {
	origin  string // lower case, with the final dot
	network cluster.Network
	catalog *catalog.Catalog
	// namespaceAt returns that of the pod with an address, or "".
	namespaceAt func(netip.Addr) string
	// client is who asks.
	client netip.Addr
}

// A node is what the zone has at a name. A name can exist with no records, when there are names below it.
type node struct {
	records []dns.RR
	exists  bool
}

func holding(records []dns.RR) node { return node{records: records, exists: len(records) > 0} }

// find returns the records of every type at a name, and the zone that holds it: "" if that is not ours.
func (z zone) find(name string) (n node, apex string) {
	lower := strings.ToLower(name)
	if addr, ok := parseReverse(lower); ok {
		n = holding(z.pointers(name, addr))
		if n.exists || z.network.ServiceCIDR.Contains(addr) || z.network.PodCIDR.Contains(addr) {
			return n, reverseZone
		}
	}
	if !dns.IsSubDomain(z.origin, lower) {
		return node{}, ""
	}
	labels := dns.SplitDomainName(lower)
	labels = labels[:len(labels)-dns.CountLabel(z.origin)]
	slices.Reverse(labels)
	switch {
	case len(labels) == 0:
		n = holding([]dns.RR{z.soa(name), &dns.NS{Hdr: header(name, dns.TypeNS), Ns: z.serverName()}})
	case slices.Equal(labels, []string{"dns-version"}):
		n = holding([]dns.RR{&dns.TXT{Hdr: header(name, dns.TypeTXT), Txt: []string{schemaVersion}}})
	case labels[0] == "svc":
		if n = z.findService(name, labels[1:]); !n.exists {
			n = z.findAlias(name, labels[1:])
		}
	case labels[0] == "pod":
		n = z.findPod(name, labels[1:])
	}
	return n, z.origin
}

// findPod answers NAMESPACE, DASHED-ADDRESS. The name spells its own answer, so no pod is looked up.
func (z zone) findPod(name string, labels []string) node {
	if len(labels) == 2 {
		if addr, ok := parseDashed(labels[1]); ok {
			return holding([]dns.RR{address(name, addr)})
		}
	}
	return node{exists: len(labels) < 2}
}

// findService answers NAMESPACE, SERVICE, and then nothing, HOST, or _PROTOCOL, _PORT.
func (z zone) findService(name string, labels []string) node {
	if len(labels) < 2 {
		return node{exists: len(labels) == 0 || len(z.catalog.ServicesIn(labels[0])) > 0}
	}
	key, rest := types.NamespacedName{Namespace: labels[0], Name: labels[1]}, labels[2:]
	service := z.catalog.Service(key)
	switch {
	case service == nil || len(rest) > 2:
		return node{}
	case service.Spec.Type == corev1.ServiceTypeExternalName:
		if len(rest) > 0 {
			return node{}
		}
		return holding([]dns.RR{&dns.CNAME{Hdr: header(name, dns.TypeCNAME), Target: dns.Fqdn(service.Spec.ExternalName)}})
	case len(rest) == 0:
		hosts := z.hosts(key, service)
		return holding(append(addresses(name, hosts), locations(name, hosts, func(namedPort) bool { return true })...))
	case strings.HasPrefix(rest[0], "_"):
		records := locations(name, z.hosts(key, service), func(p namedPort) bool {
			return p.name != "" && rest[0] == "_"+strings.ToLower(string(p.protocol)) && (len(rest) == 1 || rest[1] == "_"+p.name)
		})
		if len(rest) == 1 {
			return node{exists: len(records) > 0}
		}
		return holding(records)
	case len(rest) == 1:
		dashed, _ := parseDashed(rest[0])
		full := rest[0] + "." + z.serviceName(key)
		others := func(h host) bool { return h.name != full && h.addr != dashed }
		return holding(addresses(name, slices.DeleteFunc(z.endpoints(key, z.catalog.Slices(key)), others)))
	default:
		return node{}
	}
}

// A host is an address behind a Service's name: its cluster IP or, if it is headless, a ready endpoint.
type host struct {
	name  string
	addr  netip.Addr
	ports []namedPort
}

type namedPort struct {
	name     string
	protocol corev1.Protocol
	number   int32
}

func (z zone) hosts(key types.NamespacedName, service *corev1.Service) []host {
	addr, err := netip.ParseAddr(service.Spec.ClusterIP)
	if err != nil || !addr.Is4() {
		return z.endpoints(key, z.catalog.Slices(key))
	}
	h := host{name: z.serviceName(key), addr: addr}
	for _, p := range service.Spec.Ports {
		h.ports = append(h.ports, namedPort{p.Name, cmp.Or(p.Protocol, corev1.ProtocolTCP), p.Port})
	}
	return []host{h}
}

func (z zone) endpoints(key types.NamespacedName, endpointSlices []*discoveryv1.EndpointSlice) []host {
	var hosts []host
	for _, slice := range endpointSlices {
		var ports []namedPort
		for _, p := range slice.Ports {
			if p.Port != nil {
				ports = append(ports, namedPort{ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, corev1.ProtocolTCP), *p.Port})
			}
		}
		for _, e := range slice.Endpoints {
			if len(e.Addresses) == 0 || !ptr.Deref(e.Conditions.Ready, true) {
				continue
			}
			if addr, err := netip.ParseAddr(e.Addresses[0]); err == nil && addr.Is4() {
				label := cmp.Or(ptr.Deref(e.Hostname, ""), strings.ReplaceAll(addr.String(), ".", "-"))
				hosts = append(hosts, host{name: label + "." + z.serviceName(key), addr: addr, ports: ports})
			}
		}
	}
	return hosts
}

func (z zone) pointers(name string, addr netip.Addr) []dns.RR {
	var targets []string
	for _, service := range z.catalog.ServicesAt(addr) {
		targets = append(targets, z.serviceName(types.NamespacedName{Namespace: service.Namespace, Name: service.Name}))
	}
	for _, slice := range z.catalog.SlicesNaming(addr) {
		for _, h := range z.endpoints(catalog.ServiceOf(slice), []*discoveryv1.EndpointSlice{slice}) {
			if h.addr == addr && z.catalog.Service(catalog.ServiceOf(slice)) != nil {
				targets = append(targets, h.name)
			}
		}
	}
	slices.Sort(targets)
	var records []dns.RR
	for _, target := range slices.Compact(targets) {
		records = append(records, &dns.PTR{Hdr: header(name, dns.TypePTR), Ptr: target})
	}
	return records
}

func addresses(name string, hosts []host) []dns.RR {
	var records []dns.RR
	seen := map[netip.Addr]bool{}
	for _, h := range hosts {
		if !seen[h.addr] {
			seen[h.addr] = true
			records = append(records, address(name, h.addr))
		}
	}
	return records
}

func locations(name string, hosts []host, wanted func(namedPort) bool) []dns.RR {
	var records []dns.RR
	seen := map[dns.SRV]bool{}
	for _, h := range hosts {
		for _, p := range h.ports {
			record := dns.SRV{Hdr: header(name, dns.TypeSRV), Weight: 100, Port: uint16(p.number), Target: h.name}
			if wanted(p) && !seen[record] {
				seen[record] = true
				records = append(records, &record)
			}
		}
	}
	return records
}

func (z zone) serviceName(key types.NamespacedName) string {
	return key.Name + "." + key.Namespace + ".svc." + z.origin
}

func (z zone) serverName() string {
	return z.serviceName(types.NamespacedName{Namespace: "kube-system", Name: cluster.DNSService})
}

func (z zone) soa(apex string) dns.RR {
	return &dns.SOA{
		Hdr: header(apex, dns.TypeSOA), Ns: z.serverName(), Mbox: "hostmaster." + z.origin,
		Serial: 1, Refresh: 7200, Retry: 1800, Expire: 86400, Minttl: ttl,
	}
}

func address(name string, addr netip.Addr) dns.RR {
	return &dns.A{Hdr: header(name, dns.TypeA), A: addr.AsSlice()}
}

func header(name string, kind uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
}

func parseDashed(label string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(strings.ReplaceAll(label, "-", "."))
	return addr, err == nil && addr.Is4()
}

func parseReverse(name string) (netip.Addr, bool) {
	digits, ok := strings.CutSuffix(name, "."+reverseZone)
	backwards, err := netip.ParseAddr(digits)
	if !ok || err != nil || !backwards.Is4() {
		return netip.Addr{}, false
	}
	octets := backwards.As4()
	slices.Reverse(octets[:])
	return netip.AddrFrom4(octets), true
}
