package dns

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
)

const (
	upstreamTimeout = 2 * time.Second
	// maxInFlight bounds memory under a flood, and ends a loop through a resolver that forwards back to us.
	maxInFlight = 512
)

// A forwarder asks the host's name servers. The agent is on the host, so a stub on loopback serves it
// well, and brings the host's cache and split DNS with it.
type forwarder struct {
	servers  func() []netip.AddrPort
	inFlight atomic.Int32
	// working is the last server that answered. It goes first, so a dead one delays few queries.
	working atomic.Pointer[netip.AddrPort]
}

// hostServers reads the file each time, which follows DHCP and VPNs and costs little beside a round trip.
func hostServers(file string, self netip.Addr) []netip.AddrPort {
	resolver, _ := ReadResolver(file)
	if len(resolver.Nameservers) == 0 {
		// As the C library does.
		resolver.Nameservers = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	}
	var servers []netip.AddrPort
	for _, addr := range resolver.Nameservers {
		if addr != self {
			servers = append(servers, netip.AddrPortFrom(addr, 53))
		}
	}
	return servers
}

// exchange returns the first useful answer, or else the last refusal, or nil.
func (f *forwarder) exchange(ctx context.Context, query *dns.Msg, network string) *dns.Msg {
	defer f.inFlight.Add(-1)
	if f.inFlight.Add(1) > maxInFlight {
		return nil
	}
	servers := f.servers()
	if working := f.working.Load(); working != nil {
		if i := slices.Index(servers, *working); i > 0 {
			servers = slices.Concat(servers[i:], servers[:i])
		}
	}
	var refusal *dns.Msg
	for _, server := range servers {
		switch answer := ask(ctx, server, query, network); {
		case answer == nil:
		case answer.Rcode == dns.RcodeServerFailure || answer.Rcode == dns.RcodeRefused:
			refusal = answer
		default:
			// A server that refuses one name is not dead, and keeps its place.
			if refusal == nil {
				f.working.Store(&server)
			}
			return answer
		}
	}
	return refusal
}

func ask(ctx context.Context, server netip.AddrPort, query *dns.Msg, network string) *dns.Msg {
	client := dns.Client{Net: network, Timeout: upstreamTimeout, UDPSize: dns.DefaultMsgSize}
	conn, err := client.DialContext(ctx, server.String())
	if err != nil {
		return nil
	}
	defer conn.Close()
	// The library heeds a context's deadline, but not its end.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	answer, _, err := client.ExchangeWithConnContext(ctx, query, conn)
	if err != nil || len(answer.Question) > 0 && !strings.EqualFold(answer.Question[0].Name, query.Question[0].Name) {
		return nil
	}
	return answer
}
