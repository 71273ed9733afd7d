package dns

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"

	"github.com/miekg/dns"
)

const (
	// maxAliases bounds a chain of ExternalName Services, which may be a circle.
	maxAliases = 8
	// udpSize fits one packet on any usual path.
	udpSize = 1232
)

// A responder answers from the zone, and asks upstream for what is not in it.
type responder struct {
	zone     zone
	upstream *forwarder
}

// to returns the responder for one client.
func (r responder) to(client net.Addr) responder {
	if addr, ok := client.(interface{ AddrPort() netip.AddrPort }); ok {
		r.zone.client = addr.AddrPort().Addr().Unmap()
	}
	return r
}

// respond returns the reply to a query with one question, cut to what the client can take.
func (r responder) respond(ctx context.Context, query *dns.Msg, network string) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	edns := query.IsEdns0()
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply.Rcode = dns.RcodeNotImplemented
	case len(query.Question) != 1:
		reply.Rcode = dns.RcodeFormatError
	case edns != nil && edns.Version() != 0:
		reply.Rcode = dns.RcodeBadVers
	case query.Question[0].Qclass != dns.ClassINET, query.Question[0].Qtype == dns.TypeAXFR, query.Question[0].Qtype == dns.TypeIXFR:
		reply.Rcode = dns.RcodeRefused
	default:
		r.resolve(ctx, query, reply, network)
	}
	size := dns.MinMsgSize
	if edns != nil {
		size = min(int(edns.UDPSize()), udpSize)
		reply.SetEdns0(udpSize, edns.Do())
	}
	if network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	// Some clients fail on a long uncompressed reply even where it is allowed.
	reply.Compress = true
	return reply
}

func (r responder) resolve(ctx context.Context, query, reply *dns.Msg, network string) {
	question := query.Question[0]
	for range maxAliases {
		found, apex := r.zone.find(question.Name)
		if apex == "" {
			r.forward(ctx, query, reply, question, network)
			return
		}
		reply.Authoritative = true
		if len(found.records) == 1 && question.Qtype != dns.TypeCNAME && question.Qtype != dns.TypeANY {
			if alias, ok := found.records[0].(*dns.CNAME); ok {
				reply.Answer, question.Name = append(reply.Answer, alias), alias.Target
				continue
			}
		}
		records := ofType(found.records, question.Qtype)
		// Most clients take the first address.
		rand.Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })
		reply.Answer = append(reply.Answer, records...)
		reply.Extra = r.addressesOfTargets(records)
		if len(records) == 0 {
			reply.Ns = []dns.RR{r.zone.soa(apex)}
		}
		if !found.exists {
			reply.Rcode = dns.RcodeNameError
		}
		return
	}
	reply.Answer, reply.Rcode = nil, dns.RcodeServerFailure
}

// addressesOfTargets saves the client of an SRV query a question for each target. They are optional,
// and each costs a pass over the Service's endpoints, so a large answer gets none.
func (r responder) addressesOfTargets(records []dns.RR) []dns.RR {
	const most = 32
	var extra []dns.RR
	for _, record := range records {
		if srv, ok := record.(*dns.SRV); ok && len(records) <= most {
			target, _ := r.zone.find(srv.Target)
			extra = append(extra, ofType(target.records, dns.TypeA)...)
		}
	}
	return dns.Dedup(extra, nil)
}

func (r responder) forward(ctx context.Context, query, reply *dns.Msg, question dns.Question, network string) {
	onward := &dns.Msg{MsgHdr: query.MsgHdr, Question: []dns.Question{question}}
	onward.Id = dns.Id()
	if edns := query.IsEdns0(); edns != nil {
		onward.SetEdns0(udpSize, edns.Do())
	}
	answer := r.upstream.exchange(ctx, onward, network)
	if answer == nil {
		reply.Rcode = dns.RcodeServerFailure
		return
	}
	reply.Rcode, reply.Truncated = answer.Rcode, answer.Truncated
	reply.AuthenticatedData = answer.AuthenticatedData && len(reply.Answer) == 0
	reply.Answer, reply.Ns = append(reply.Answer, answer.Answer...), answer.Ns
	for _, record := range answer.Extra {
		if record.Header().Rrtype != dns.TypeOPT {
			reply.Extra = append(reply.Extra, record)
		}
	}
}

func ofType(records []dns.RR, kind uint16) []dns.RR {
	var matching []dns.RR
	for _, record := range records {
		if kind == dns.TypeANY || record.Header().Rrtype == kind {
			matching = append(matching, record)
		}
	}
	return matching
}
