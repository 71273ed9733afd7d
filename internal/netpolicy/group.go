// Package netpolicy is what the NetworkPolicy controller and the nodes agree on.
//
// A node may not read other nodes' pods. So the controller publishes the addresses behind each selector of
// a policy, as EndpointSlices in kube-system that belong to no Service. Nodes watch those anyway.
package netpolicy

import (
	"crypto/sha256"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"wherry.dev/wherry/internal/podinfo"
)

// GroupLabel holds the name of the Group that an EndpointSlice in kube-system lists.
const GroupLabel = "wherry.dev/policy-group"

// ListedBy returns the name of the Group that a slice lists, if any, as an index takes it. It trusts only kube-system:
// elsewhere a tenant could add itself to a group.
func ListedBy(slice *discoveryv1.EndpointSlice) []string {
	if group := slice.Labels[GroupLabel]; group != "" && slice.Namespace == metav1.NamespaceSystem {
		return []string{group}
	}
	return nil
}

// A Group is the pods that a peer of a policy stands for. Policies that ask alike share one.
type Group struct {
	// Namespace is where the pods are, unless Namespaces is set.
	Namespace  string
	Namespaces *metav1.LabelSelector
	Pods       metav1.LabelSelector
	// Port, if set, keeps only the pods that have it. Its number is published with them.
	Port NamedPort
}

// Name is the same for equal groups.
func (g Group) Name() string {
	// A selector's String is generated, and prints maps in order.
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", g.Namespace, g.Namespaces.String(), g.Pods.String(), g.Port))
	return fmt.Sprintf("policy-%x", sum[:16])
}

// A NamedPort has a different number in each pod.
type NamedPort struct {
	Name     string
	Protocol corev1.Protocol
}

// Named returns the name of a policy's port, if it is given by one.
func Named(port networkingv1.NetworkPolicyPort) (NamedPort, bool) {
	if port.Port == nil || port.Port.Type != intstr.String {
		return NamedPort{}, false
	}
	return NamedPort{port.Port.StrVal, *port.Protocol}, true
}

// In returns the port's number in a pod, or zero.
func (p NamedPort) In(pod *corev1.Pod) int32 { return podinfo.NamedPort(pod, p.Name, p.Protocol) }

// A Rule allows traffic in one direction. It has at least one peer: the empty one stands for anyone.
type Rule struct {
	Peers []networkingv1.NetworkPolicyPeer
	Ports []networkingv1.NetworkPolicyPort
}

// Rules returns what a policy allows in a direction, and whether it governs that direction at all.
func Rules(policy *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) (rules []Rule, governs bool) {
	if !slices.Contains(policy.Spec.PolicyTypes, direction) {
		return nil, false
	}
	add := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		if len(peers) == 0 {
			peers = []networkingv1.NetworkPolicyPeer{{}}
		}
		rules = append(rules, Rule{peers, ports})
	}
	if direction == networkingv1.PolicyTypeIngress {
		for _, rule := range policy.Spec.Ingress {
			add(rule.From, rule.Ports)
		}
	} else {
		for _, rule := range policy.Spec.Egress {
			add(rule.To, rule.Ports)
		}
	}
	return rules, true
}

// GroupOf returns the pods that a peer of a policy in a namespace may stand for, which are all pods
// if it selects none by label.
func GroupOf(namespace string, peer networkingv1.NetworkPolicyPeer, port NamedPort) (g Group, byLabel bool) {
	g = Group{Namespaces: peer.NamespaceSelector, Port: port}
	if peer.PodSelector != nil {
		g.Pods = *peer.PodSelector
	}
	switch {
	case peer.NamespaceSelector != nil:
	case peer.PodSelector != nil:
		g.Namespace = namespace
	default:
		g.Namespaces = &metav1.LabelSelector{}
		return g, false
	}
	return g, true
}

// Groups returns the groups that nodes need in order to enforce a policy. They find the named ports of
// incoming traffic in their own pods.
func Groups(policy *networkingv1.NetworkPolicy) (groups []Group) {
	for _, direction := range policy.Spec.PolicyTypes {
		rules, _ := Rules(policy, direction)
		for _, rule := range rules {
			for _, peer := range rule.Peers {
				if g, byLabel := GroupOf(policy.Namespace, peer, NamedPort{}); byLabel {
					groups = append(groups, g)
				}
				for _, port := range rule.Ports {
					if name, ok := Named(port); ok && direction == networkingv1.PolicyTypeEgress {
						g, _ := GroupOf(policy.Namespace, peer, name)
						groups = append(groups, g)
					}
				}
			}
		}
	}
	return groups
}
