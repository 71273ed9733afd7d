// Package policy turns NetworkPolicies into nftables rules for the pods of one node.
//
// Connections are judged once, by their first packet and after a Service's address has been translated.
// What the host itself sends to its pods, such as probes, is never held back.
package policy

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/netpolicy"
	"wherry.dev/wherry/nodeagent/network/nft"
)

const (
	allowChain = "policy/allow"
	// dnsMark is on connections to cluster DNS, which are judged before translation makes them the host's.
	dnsMark = 0x1000
)

// A World is all that the rules depend on.
type World struct {
	Policies []*networkingv1.NetworkPolicy
	// Pods are those of this node, by address. One that the API has forgotten is nil.
	Pods map[netip.Addr]*corev1.Pod
	// Members returns the addresses in a group, by the number of its named port, or under zero.
	Members func(group string) map[uint16][]netip.Addr
	DNS     netip.Addr
	// PodCIDR is the cluster's.
	PodCIDR netip.Prefix
}

// A direction says which end of a connection is the pod's, and which the peer's.
type direction struct {
	policyType    networkingv1.PolicyType
	byPod, byPeer func(verdictMap string) nft.Rule
	peer          func(netip.Prefix) nft.Rule
}

var (
	ingress = direction{networkingv1.PolicyTypeIngress, nft.ByDestination, nft.BySource, nft.From}
	egress  = direction{networkingv1.PolicyTypeEgress, nft.BySource, nft.ByDestination, nft.To}
)

func (d direction) name() string { return "policy/" + strings.ToLower(string(d.policyType)) }

// Render returns the rules.
func Render(w World) nft.Objects {
	r := renderer{nft.NewObjects(), w, w.policiesByPod()}
	r.Chains[allowChain] = nft.Chain{Rules: []nft.Rule{nft.Accept}}
	known := nft.Join(nft.Established, nft.Accept)
	// Each direction has a base chain of its own, since a connection must pass both.
	for _, d := range []direction{ingress, egress} {
		r.Sets[d.name()] = nft.HostMap
		r.Chains[d.name()] = nft.Chain{Hook: nft.FilterForward, Rules: []nft.Rule{known, d.byPod(d.name())}}
		for addr, pod := range w.Pods {
			r.pod(d, addr, pod)
		}
	}
	leaving := egress.byPod(egress.name())
	toDNS := nft.To(netip.PrefixFrom(w.DNS, 32))
	r.Chains["policy/dns"] = nft.Chain{Hook: nft.FilterPrerouting, Rules: []nft.Rule{
		known,
		nft.Join(toDNS, nft.ToPorts(corev1.ProtocolUDP, 53, 53), nft.Mark(dnsMark), leaving),
		nft.Join(toDNS, nft.ToPorts(corev1.ProtocolTCP, 53, 53), nft.Mark(dnsMark), leaving),
	}}
	r.Chains["policy/host"] = nft.Chain{Hook: nft.FilterInput, Rules: []nft.Rule{known, nft.Join(nft.Marked(dnsMark), nft.Accept), leaving}}
	// The built-in ingress is the one part of the host that sends from the pod range to its own pods.
	r.Chains["policy/built-in-ingress"] = nft.Chain{Hook: nft.FilterOutput, Rules: []nft.Rule{known, nft.Join(nft.From(w.PodCIDR), ingress.byPod(ingress.name()))}}
	return r.Objects
}

type renderer struct {
	nft.Objects
	World
	selecting map[*corev1.Pod][]*networkingv1.NetworkPolicy
}

// pod isolates a pod in a direction, if any policy says so. One whose labels are no longer known is cut off.
func (r renderer) pod(d direction, addr netip.Addr, pod *corev1.Pod) {
	isolated := pod == nil
	// A pod may always reach itself, which through a Service takes it past these rules.
	rules := []nft.Rule{nft.Join(d.peer(netip.PrefixFrom(addr, 32)), nft.Accept)}
	for _, policy := range r.selecting[pod] {
		allowed, governs := netpolicy.Rules(policy, d.policyType)
		isolated = isolated || governs
		for i, rule := range allowed {
			// The chains of a rule are shared by all pods, so that many pods do not multiply a long policy.
			name := fmt.Sprintf("%s/%s/%d", d.name(), policy.UID, i)
			if _, rendered := r.Chains[name]; !rendered {
				r.rule(d, name, policy.Namespace, rule)
			}
			rules = append(rules, nft.Jump(name))
			for _, port := range rule.Ports {
				if named, ok := netpolicy.Named(port); ok && d.policyType == ingress.policyType && named.In(pod) != 0 {
					number := uint16(named.In(pod))
					rules = append(rules, nft.Join(nft.ToPorts(named.Protocol, number, number), nft.Jump(peersOf(name))))
				}
			}
		}
	}
	if isolated {
		name := fmt.Sprintf("%s/%s", d.name(), addr)
		r.Chains[name] = nft.Chain{Rules: append(rules, nft.Drop)}
		r.Targets[nft.Key{Map: d.name(), Addr: addr}] = name
	}
}

// policiesByPod returns the policies that select each pod, in order of name.
func (w World) policiesByPod() map[*corev1.Pod][]*networkingv1.NetworkPolicy {
	selecting := map[*corev1.Pod][]*networkingv1.NetworkPolicy{}
	for _, policy := range slices.SortedFunc(slices.Values(w.Policies), func(a, b *networkingv1.NetworkPolicy) int { return strings.Compare(a.Name, b.Name) }) {
		selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
		for _, pod := range w.Pods {
			if err == nil && pod != nil && pod.Namespace == policy.Namespace && selector.Matches(labels.Set(pod.Labels)) {
				selecting[pod] = append(selecting[pod], policy)
			}
		}
	}
	return selecting
}

func peersOf(rule string) string { return rule + "/peers" }

// rule adds a chain that matches the rule's ports, and one behind it that accepts its peers.
func (r renderer) rule(d direction, name, namespace string, rule netpolicy.Rule) {
	var peers, ports []nft.Rule
	for i, peer := range rule.Peers {
		if g, byLabel := netpolicy.GroupOf(namespace, peer, netpolicy.NamedPort{}); byLabel {
			peers = append(peers, d.byPeer(r.set(g.Name(), 0, r.Members(g.Name())[0])))
		} else {
			peers = append(peers, r.within(d, fmt.Sprint(peersOf(name), "/", i), peer.IPBlock, []nft.Rule{nft.Accept})...)
		}
	}
	toPeers := nft.Jump(peersOf(name))
	if len(rule.Ports) == 0 {
		ports = append(ports, toPeers)
	}
	for i, port := range rule.Ports {
		named, isNamed := netpolicy.Named(port)
		switch {
		case port.Port == nil:
			ports = append(ports, nft.Join(nft.ToPorts(*port.Protocol, 0, 65535), toPeers))
		case !isNamed:
			first := port.Port.IntVal
			ports = append(ports, nft.Join(nft.ToPorts(*port.Protocol, uint16(first), uint16(ptr.Deref(port.EndPort, first))), toPeers))
		case d.policyType == egress.policyType:
			ports = append(ports, r.toNamedPort(fmt.Sprint(name, "/port/", i), namespace, rule.Peers, named)...)
		}
	}
	r.Chains[name], r.Chains[peersOf(name)] = nft.Chain{Rules: ports}, nft.Chain{Rules: peers}
}

func (r renderer) toNamedPort(name, namespace string, peers []networkingv1.NetworkPolicyPeer, port netpolicy.NamedPort) (rules []nft.Rule) {
	for i, peer := range peers {
		g, _ := netpolicy.GroupOf(namespace, peer, port)
		members := r.Members(g.Name())
		var numbers []nft.Rule
		for _, number := range slices.Sorted(maps.Keys(members)) {
			numbers = append(numbers, nft.Join(nft.ToPorts(port.Protocol, number, number), egress.byPeer(r.set(g.Name(), number, members[number]))))
		}
		rules = append(rules, r.within(egress, fmt.Sprint(name, "/", i), peer.IPBlock, numbers)...)
	}
	return rules
}

// set adds a map that accepts the given addresses, and returns its name.
func (r renderer) set(group string, port uint16, addrs []netip.Addr) string {
	name := fmt.Sprintf("%s/%d", group, port)
	r.Sets[name] = nft.HostMap
	for _, addr := range addrs {
		r.Targets[nft.Key{Map: name, Addr: addr}] = allowChain
	}
	return name
}

// within confines rules to the peers in an address block, if there is one. No packet here is in an IPv6 block.
// Each exception takes a rule in the named chain, since the kernel limits the length of one.
func (r renderer) within(d direction, name string, block *networkingv1.IPBlock, rules []nft.Rule) []nft.Rule {
	if block == nil {
		return rules
	}
	var matches, exceptions []nft.Rule
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil || !prefix.Addr().Is4() {
			return nil
		}
		matches = append(matches, d.peer(prefix))
	}
	for _, match := range matches[1:] {
		exceptions = append(exceptions, nft.Join(match, nft.Return))
	}
	r.Chains[name] = nft.Chain{Rules: append(exceptions, rules...)}
	return []nft.Rule{nft.Join(matches[0], nft.Jump(name))}
}
