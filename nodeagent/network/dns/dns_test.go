package dns

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/tools/cache"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/network/catalog"
)

func fixture(t testing.TB, upstream ...netip.AddrPort) responder {
	services := cache.NewSharedIndexInformer(nil, &corev1.Service{}, 0, cache.Indexers{})
	endpointSlices := cache.NewSharedIndexInformer(nil, &discoveryv1.EndpointSlice{}, 0, cache.Indexers{})
	c, err := catalog.New(services, endpointSlices, func() {})
	if err != nil {
		t.Fatal(err)
	}
	for name, spec := range map[string]corev1.ServiceSpec{
		"web":    {ClusterIP: "10.53.0.20", Ports: []corev1.ServicePort{{Name: "http", Port: 80}}},
		"db":     {ClusterIP: "None"},
		"big":    {ClusterIP: "None"},
		"empty":  {ClusterIP: "None"},
		"alias":  {Type: corev1.ServiceTypeExternalName, ExternalName: "web.shop.svc.cluster.local"},
		"circle": {Type: corev1.ServiceTypeExternalName, ExternalName: "circle.shop.svc.cluster.local"},
	} {
		_ = services.GetIndexer().Add(&corev1.Service{Namespace: "shop", Name: name, Annotations: map[string]string{
			cluster.AliasesAnnotation: map[string]string{"web": "both,db,api.other.svc,api.other.svc.cluster.local", "db": "both, My_db,\nsql.internal"}[name],
		}, Spec: spec})
	}
	endpoints := map[string][]discoveryv1.Endpoint{"db": {
		{Addresses: []string{"10.52.0.2"}, Hostname: new("db-0")},
		{Addresses: []string{"10.52.0.3"}},
		{Addresses: []string{"10.52.0.4"}, Hostname: new("db-2"), Conditions: discoveryv1.EndpointConditions{Ready: new(false)}},
	}}
	for i := range 200 {
		endpoints["big"] = append(endpoints["big"], discoveryv1.Endpoint{Addresses: []string{fmt.Sprint("10.52.1.", i)}})
	}
	for name, list := range endpoints {
		_ = endpointSlices.GetIndexer().Add(&discoveryv1.EndpointSlice{
			Namespace: "shop", Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name, corev1.IsHeadlessService: ""},
			Endpoints: list, Ports: []discoveryv1.EndpointPort{{Name: new("sql"), Port: new(int32(5432))}},
		})
	}
	network := cluster.Network{PodCIDR: netip.MustParsePrefix("10.52.0.0/16"), ServiceCIDR: netip.MustParsePrefix("10.53.0.0/16")}
	return responder{
		zone: zone{origin: "cluster.local.", network: network, catalog: c, namespaceAt: func(addr netip.Addr) string {
			return map[string]string{"10.52.0.2": "shop", "10.52.0.9": "other"}[addr.String()]
		}},
		upstream: &forwarder{servers: func() []netip.AddrPort { return slices.Clone(upstream) }},
	}
}

// summary is the sorted data of the answers, or the code if there are none.
func summary(reply *dns.Msg) string {
	var data []string
	for _, record := range reply.Answer {
		data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	if slices.Sort(data); len(data) == 0 {
		return dns.RcodeToString[reply.Rcode]
	}
	return strings.Join(data, ", ")
}

// In these, "~" stands for shop.svc.cluster.local.
var records = map[string]string{
	"A web.~":                            "10.53.0.20",
	"A WeB.~":                            "10.53.0.20",
	"AAAA web.~":                         "NOERROR",
	"A missing.~":                        "NXDOMAIN",
	"A web.shop.~":                       "NXDOMAIN",
	"SRV _http._tcp.web.~":               "0 100 80 web.~",
	"SRV _http._udp.web.~":               "NXDOMAIN",
	"SRV _tcp.web.~":                     "NOERROR",
	"PTR 20.0.53.10.in-addr.arpa.":       "web.~",
	"PTR 21.0.53.10.in-addr.arpa.":       "NXDOMAIN",
	"A db.~":                             "10.52.0.2, 10.52.0.3",
	"A db-0.db.~":                        "10.52.0.2",
	"A 10-52-0-3.db.~":                   "10.52.0.3",
	"A db-2.db.~":                        "NXDOMAIN",
	"A My_db.~":                          "10.52.0.2, 10.52.0.3",
	"A sql.internal.~":                   "NXDOMAIN",
	"A both.~":                           "10.52.0.2, 10.52.0.3, 10.53.0.20",
	"A my_db.other.svc.cluster.local.":   "NXDOMAIN",
	"A empty.~":                          "NXDOMAIN",
	"SRV _sql._tcp.db.~":                 "0 100 5432 10-52-0-3.db.~, 0 100 5432 db-0.db.~",
	"SRV db.~":                           "0 100 5432 10-52-0-3.db.~, 0 100 5432 db-0.db.~",
	"PTR 2.0.52.10.in-addr.arpa.":        "db-0.db.~",
	"PTR 4.0.52.10.in-addr.arpa.":        "NXDOMAIN",
	"A alias.~":                          "10.53.0.20, web.~",
	"CNAME alias.~":                      "web.~",
	"A circle.~":                         "SERVFAIL",
	"A ~":                                "NOERROR",
	"A nowhere.svc.cluster.local.":       "NXDOMAIN",
	"A 10-52-0-9.x.pod.cluster.local.":   "10.52.0.9",
	"A 10-52-0-999.x.pod.cluster.local.": "NXDOMAIN",
	"TXT dns-version.cluster.local.":     `"1.1.0"`,
	"AXFR cluster.local.":                "REFUSED",
	"A not-cluster.local.":               "SERVFAIL",
}

var expand = strings.NewReplacer("~", "shop.svc.cluster.local.").Replace

func query(text string) *dns.Msg {
	kind, name, _ := strings.Cut(expand(text), " ")
	return new(dns.Msg).SetQuestion(name, dns.StringToType[kind])
}

func TestRecords(t *testing.T) {
	r := fixture(t)
	for question, want := range records {
		reply := r.respond(t.Context(), query(question), "udp")
		if got := summary(reply); got != expand(want) {
			t.Errorf("%s: got %s, want %s", question, got, expand(want))
		}
		if (want == "NXDOMAIN" || want == "NOERROR") && len(reply.Ns) != 1 {
			t.Errorf("%s: a negative answer has no SOA record", question)
		}
	}
}

func TestAnAliasWithDotsCapturesNoNameOfOthers(t *testing.T) {
	own, other := &net.UDPAddr{IP: net.IPv4(10, 52, 0, 2)}, &net.TCPAddr{IP: net.IPv4(10, 52, 0, 9)}
	for _, tc := range []struct {
		client         net.Addr
		question, want string
	}{
		{own, "A sql.internal.~", "10.52.0.2, 10.52.0.3"},
		// This is the first that a pod asks of the outside name sql.internal.shop.
		{other, "A sql.internal.~", "NXDOMAIN"},
		{other, "A my_db.~", "10.52.0.2, 10.52.0.3"},
		{own, "A api.other.svc.~", "NXDOMAIN"},
		{own, "A api.other.svc.cluster.local.~", "NXDOMAIN"},
	} {
		if got := summary(fixture(t).to(tc.client).respond(t.Context(), query(tc.question), "udp")); got != tc.want {
			t.Errorf("%s from %s: got %s, want %s", tc.question, tc.client, got, tc.want)
		}
	}
}

func TestLargeAnswersAreCutToTheTransport(t *testing.T) {
	r := fixture(t)
	for size, q := range map[int]*dns.Msg{dns.MinMsgSize: query("A big.~"), udpSize: query("A big.~").SetEdns0(4096, false)} {
		if reply := r.respond(t.Context(), q, "udp"); !reply.Truncated || reply.Len() > size || reply.Len() < size-32 {
			t.Errorf("for %d bytes over UDP: got %d, truncated %t", size, reply.Len(), reply.Truncated)
		}
	}
	if reply := r.respond(t.Context(), query("A big.~"), "tcp"); reply.Truncated || len(reply.Answer) != 200 {
		t.Errorf("over TCP: got %d of 200 answers", len(reply.Answer))
	}
}

func TestForwardingPassesOverDeadAndRefusingServers(t *testing.T) {
	server := func(rcode int) (netip.AddrPort, net.PacketConn) {
		conn, err := net.ListenPacket("udp4", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		go func() {
			_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) { _ = w.WriteMsg(new(dns.Msg).SetRcode(q, rcode)) }))
		}()
		return netip.MustParseAddrPort(conn.LocalAddr().String()), conn
	}
	dead, conn := server(dns.RcodeSuccess)
	refusing, _ := server(dns.RcodeRefused)
	working, _ := server(dns.RcodeNameError)
	_ = conn.Close()
	if got := summary(fixture(t, dead, refusing, working).respond(t.Context(), query("A example.test."), "udp")); got != "NXDOMAIN" {
		t.Errorf("got %s, want the last server's NXDOMAIN", got)
	}
}

func FuzzEveryQueryGetsAReplyThatFits(f *testing.F) {
	for question := range records {
		packed, _ := query(question).Pack()
		f.Add(packed)
	}
	r := fixture(f)
	f.Fuzz(func(t *testing.T, packet []byte) {
		var q dns.Msg
		if q.Unpack(packet) != nil {
			return
		}
		if packed, err := r.respond(t.Context(), &q, "udp").Pack(); err != nil || len(packed) > udpSize {
			t.Errorf("the reply has %d bytes: %v", len(packed), err)
		}
	})
}

const resolvConf = "# nameserver 192.0.2.9\nnameserver 192.0.2.1 ; first\nnameserver nonsense\ndomain old\nsearch a.test. . b.test\r\noptions ndots:2\noptions edns0"

func TestParseResolver(t *testing.T) {
	if diff := cmp.Diff("{[192.0.2.1] [a.test b.test] [ndots:2 edns0]}", fmt.Sprint(parseResolver(resolvConf))); diff != "" {
		t.Errorf("resolver (-want +got):\n%s", diff)
	}
}

func FuzzResolverGivesSingleWords(f *testing.F) {
	f.Add(resolvConf)
	f.Fuzz(func(t *testing.T, text string) {
		r := parseResolver(text)
		for _, word := range slices.Concat(r.Searches, r.Options) {
			if word == "" || strings.ContainsAny(word, " \t\r\n#;") {
				t.Errorf("%q would change the meaning of a pod's resolv.conf", word)
			}
		}
	})
}
