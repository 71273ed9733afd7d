package proxy

import (
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/network/nft"
	"wherry.dev/wherry/nodeagent/network/peers"
	"wherry.dev/wherry/nodeagent/network/podlink"
)

// The marks are on connections, not packets, so they neither affect routing nor pass to a tunnel's packets.
const (
	// ExposedMark is on connections that came by a node port, host port, external IP or load balancer.
	ExposedMark    = 0x2000
	masqueradeMark = 0x4000
)

const (
	addressMap    = "addresses"
	portMap       = "node-ports"
	servicesChain = "services"
	refuseChain   = "refuse"
	outsideChain  = "from-outside"
	nodeMap       = "nodes"
	nodeChain     = "from-node"
)

var loopbackRange = netip.MustParsePrefix("127.0.0.0/8")

// renderBase returns the part of the table that is the same whatever Services and pods exist.
func renderBase(network cluster.Network) nft.Objects {
	fromPod := nft.FromLinks(podlink.Prefix)
	refuse := nft.Goto(refuseChain)
	o := nft.NewObjects()
	o.Sets[addressMap] = nft.AddressMap
	o.Sets[portMap] = nft.PortMap
	o.Sets[nodeMap] = nft.HostMap

	o.Chains["guard"] = nft.Chain{Hook: nft.RawPrerouting, Rules: []nft.Rule{
		nft.Join(fromPod, nft.Spoofed, nft.Drop),
		nft.Join(fromPod, nft.Accept),
		nft.Join(nft.FromLoopback, nft.Accept),
		nft.Goto(outsideChain),
	}}
	// A neighbour that routes the cluster's ranges to this host gets nothing: no pod, cluster IP or DNS.
	// Only other nodes reach pods, and their pods do if they come the way that this host would answer.
	o.Chains[outsideChain] = nft.Chain{Rules: []nft.Rule{
		nft.Join(nft.To(network.ServiceCIDR), nft.Drop),
		nft.Join(nft.From(network.PodCIDR), nft.Spoofed, nft.Drop),
		nft.Join(nft.From(network.PodCIDR), nft.Accept),
		nft.BySource(nodeMap),
		nft.Join(nft.To(network.PodCIDR), nft.Drop),
	}}
	o.Chains[nodeChain] = nft.Chain{Rules: []nft.Rule{nft.Accept}}

	o.Chains["prerouting"] = nft.Chain{Hook: nft.NATPrerouting, Rules: []nft.Rule{nft.Goto(servicesChain)}}
	o.Chains["output"] = nft.Chain{Hook: nft.NATOutput, Rules: []nft.Rule{nft.Goto(servicesChain)}}
	o.Chains[servicesChain] = nft.Chain{Rules: []nft.Rule{
		nft.ByAddress(addressMap),
		nft.Join(nft.To(network.ServiceCIDR), refuse),
		nft.Join(nft.NotTo(loopbackRange), nft.ToHost, nft.ByPort(portMap)),
	}}
	// ICMP errors are rate-limited, and resets are not.
	o.Chains[refuseChain] = nft.Chain{Rules: []nft.Rule{nft.Join(nft.TCP, nft.Reset), nft.Reject}}

	// A packet that conntrack finds invalid is not translated, and whoever got it would reset the connection.
	// Unused addresses are routed to loopback: the host's packets for them reach input, and a pod's forward.
	o.Chains["input"] = nft.Chain{Hook: nft.FilterInput, Rules: []nft.Rule{
		nft.Join(fromPod, nft.Invalid, nft.Drop),
		nft.Join(nft.To(network.ServiceCIDR), nft.Invalid, nft.Drop),
		nft.Join(nft.To(network.PodCIDR), nft.New, refuse),
	}}
	o.Chains["forward"] = nft.Chain{Hook: nft.FilterForward, Rules: []nft.Rule{
		nft.Join(fromPod, nft.Invalid, nft.Drop),
		nft.Join(nft.ToLoopback, nft.To(network.PodCIDR), refuse),
		nft.Join(nft.ToLoopback, nft.To(network.ServiceCIDR), refuse),
		// A pod that is sent to itself would discard a packet from its own address.
		nft.Join(fromPod, nft.New, nft.Translated, nft.TurningBack, nft.Mark(masqueradeMark)),
	}}
	o.Chains["postrouting"] = nft.Chain{Hook: nft.NATPostrouting, Rules: []nft.Rule{
		nft.Join(nft.Marked(masqueradeMark), nft.Masquerade),
		nft.Join(nft.From(network.PodCIDR), nft.NotTo(network.PodCIDR), nft.Masquerade),
		// The answer to the host's own address would not come back through the tunnel.
		nft.Join(nft.ToLinks(peers.TunnelLink), nft.NotFrom(network.PodCIDR), nft.Masquerade),
	}}
	return o
}

// renderNodes returns what depends on the addresses of the other nodes.
func renderNodes(nodes []netip.Addr) nft.Objects {
	o := nft.NewObjects()
	if len(nodes) == 0 {
		// The tunnel's port is not ours to guard.
		return o
	}
	for _, addr := range nodes {
		o.Targets[nft.Key{Map: nodeMap, Addr: addr}] = nodeChain
	}
	tunnel := nft.ToPorts(corev1.ProtocolUDP, cluster.OverlayPort, cluster.OverlayPort)
	o.Chains["tunnel-input"] = nft.Chain{Hook: nft.FilterInput, Rules: []nft.Rule{nft.Join(tunnel, nft.BySource(nodeMap)), nft.Join(tunnel, nft.Drop)}}
	// Masquerading would make a pod's own tunnel packets, with any source inside, pass for its node's.
	o.Chains["tunnel-forward"] = nft.Chain{Hook: nft.FilterForward, Rules: []nft.Rule{nft.Join(nft.FromLinks(podlink.Prefix), tunnel, nft.Drop)}}
	return o
}

// render returns the chains, sets and map elements of ports. No two ports share any.
func render(network cluster.Network, ports []port) nft.Objects {
	o := nft.NewObjects()
	for _, p := range ports {
		r := renderer{Objects: o, port: p, podCIDR: network.PodCIDR}
		for f, d := range p.Frontends {
			key := nft.Key{Map: addressMap, Addr: f.Addr.Addr(), Protocol: nft.ProtocolNumbers[f.Protocol], Port: f.Addr.Port()}
			if key.Addr == anyAddress {
				key.Map, key.Addr = portMap, netip.Addr{}
			}
			// Loopback is a relay's to serve. The chain is still made, as the record that the next agent reads.
			if entrance := r.entrance(d); d != hostPort || !key.Addr.IsLoopback() {
				o.Targets[key] = entrance
			}
		}
	}
	return o
}

// A renderer adds the chains of one port as they are needed. Each method returns its chain's name.
type renderer struct {
	nft.Objects
	port    port
	podCIDR netip.Prefix
}

func (r renderer) chain(kind string, rules ...nft.Rule) string {
	name := kind + "/" + r.port.Name
	r.Chains[name] = nft.Chain{Rules: rules}
	return name
}

func (r renderer) entrance(d door) string {
	switch {
	case d == clusterIP:
		return r.balance(r.port.InternalLocal)
	case d == hostPort:
		return r.chain(hostPortKind, nft.Join(nft.Mark(ExposedMark), r.dnat(r.port.Endpoints[0].Addr)))
	case d == loadBalancer && r.port.Restricted:
		var rules []nft.Rule
		admit := nft.Goto(r.external())
		for _, source := range r.port.SourceRanges {
			rules = append(rules, nft.Join(nft.From(source), admit))
		}
		return r.chain("sources", append(rules, nft.Drop)...)
	default:
		return r.external()
	}
}

func (r renderer) external() string {
	anywhere := nft.Goto(r.balance(false))
	if !r.port.ExternalLocal {
		// The answer of an endpoint on another node must come back this way.
		return r.chain("external", nft.Join(nft.Mark(ExposedMark|masqueradeMark), anywhere))
	}
	// The policy is for clients outside: pods and the host reach every endpoint.
	return r.chain("external",
		nft.Mark(ExposedMark),
		nft.Join(nft.From(r.podCIDR), anywhere),
		nft.Join(nft.FromHost, nft.Mark(masqueradeMark), anywhere),
		nft.Goto(r.balance(true)),
	)
}

// balance picks an endpoint by a run of rules, the i-th of n taking one in n-i. A map for each Service
// would be shorter, but the kernel finds sets by walking a list, which thousands of Services make slow.
func (r renderer) balance(localOnly bool) string {
	kind, targets := "any", r.port.usable(localOnly)
	if localOnly {
		kind = "local"
	}
	switch {
	case len(r.port.Endpoints) == 0:
		return r.chain(kind, nft.Goto(refuseChain))
	case len(targets) == 0:
		// The Service is up, only not here. A client that retries may get another node.
		return r.chain(kind, nft.Drop)
	}
	var returning, fresh []nft.Rule
	for i, target := range targets {
		action := r.dnat(target)
		if r.port.Affinity > 0 {
			clients := fmt.Sprintf("clients/%s/%s/%d", r.port.Name, target.Addr(), target.Port())
			r.Sets[clients] = nft.ClientSet
			action = nft.Join(nft.Remember(clients, r.port.Affinity), action)
			returning = append(returning, nft.Join(nft.Remembered(clients), action))
		}
		fresh = append(fresh, nft.Join(nft.OneIn(len(targets)-i), action))
	}
	if r.port.Affinity > 0 {
		// Reached when the sets are full.
		fresh = append(fresh, r.dnat(targets[0]))
	}
	return r.chain(kind, append(returning, fresh...)...)
}

func (r renderer) dnat(target netip.AddrPort) nft.Rule {
	return nft.DNAT(nft.ProtocolNumbers[r.port.Protocol], target)
}
