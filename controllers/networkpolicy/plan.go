package networkpolicy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/netpolicy"
	"wherry.dev/wherry/internal/podinfo"
)

// sliceBits splits a group by address, so that a pod's coming or going moves no other to another slice.
const sliceBits = 23

// A group has its selectors parsed.
type group struct {
	netpolicy.Group
	namespaces, pods labels.Selector
}

func parse(g netpolicy.Group) group {
	return group{g, control.Selector(g.Namespaces), control.Selector(&g.Pods)}
}

func (g group) covers(namespace *corev1.Namespace) bool {
	return namespace.Name == g.Namespace || g.namespaces.Matches(labels.Set(namespace.Labels))
}

func (g group) selects(pod *corev1.Pod) bool { return g.pods.Matches(labels.Set(pod.Labels)) }

type world struct {
	Namespaces []*corev1.Namespace
	Selected   func(namespace string, selector labels.Selector) []*corev1.Pod
	Nodes      func() []*corev1.Node
	DNS        netip.Addr
}

// plan returns the slices that a group should have, by name.
func plan(g group, w world) map[string]*discoveryv1.EndpointSlice {
	groupName, want := g.Name(), map[string]*discoveryv1.EndpointSlice{}
	for _, pod := range w.members(g) {
		addr, port := address(pod), g.Port.In(pod)
		if !addr.IsValid() || (g.Port.Name != "" && port == 0) {
			continue
		}
		name := fmt.Sprintf("%s-%d-%s", groupName, port, netip.PrefixFrom(addr, sliceBits).Masked().Addr())
		if want[name] == nil {
			want[name] = newSlice(name, groupName, g.Port, port)
		}
		want[name].Endpoints = append(want[name].Endpoints, discoveryv1.Endpoint{Addresses: []string{addr.String()}})
	}
	for _, s := range want {
		slices.SortFunc(s.Endpoints, func(a, b discoveryv1.Endpoint) int { return strings.Compare(a.Addresses[0], b.Addresses[0]) })
	}
	return want
}

func newSlice(name, group string, port netpolicy.NamedPort, number int32) *discoveryv1.EndpointSlice {
	s := &discoveryv1.EndpointSlice{
		Namespace: metav1.NamespaceSystem, Name: name, Labels: map[string]string{
			netpolicy.GroupLabel: group, discoveryv1.LabelManagedBy: "network-policy.wherry.dev",
		},
		AddressType: discoveryv1.AddressTypeIPv4,
	}
	if number != 0 {
		s.Ports = []discoveryv1.EndpointPort{{Name: &port.Name, Protocol: &port.Protocol, Port: &number}}
	}
	return s
}

func (w world) members(g group) (members []*corev1.Pod) {
	for _, namespace := range w.Namespaces {
		if !g.covers(namespace) {
			continue
		}
		members = append(members, w.Selected(namespace.Name, g.pods)...)
		if namespace.Name == metav1.NamespaceSystem {
			members = append(members, pods.Filter(append(ingressPods(w.Nodes()...), dnsPod(w.DNS)), g.selects)...)
		}
	}
	return members
}

// dnsPod stands for cluster DNS, which the agents serve. Policies are written as if pods did.
func dnsPod(addr netip.Addr) *corev1.Pod {
	return &corev1.Pod{
		Labels: map[string]string{"k8s-app": "kube-dns"},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{
			{Name: "dns", Protocol: corev1.ProtocolUDP, ContainerPort: 53}, {Name: "dns-tcp", Protocol: corev1.ProtocolTCP, ContainerPort: 53},
		}}}},
		Status: corev1.PodStatus{PodIP: addr.String()},
	}
}

// ingressPods stand for the built-in ingress in the same way.
func ingressPods(nodes ...*corev1.Node) (stand []*corev1.Pod) {
	for _, node := range nodes {
		if cluster.IsIngressNode(node) {
			stand = append(stand, &corev1.Pod{
				Namespace: metav1.NamespaceSystem, Labels: map[string]string{"k8s-app": "wherry-ingress"},
				Status: corev1.PodStatus{PodIP: cluster.IngressSource(node).String()},
			})
		}
	}
	return stand
}

// address returns the address that is a pod's own, if it holds one. The pod may be nil.
func address(pod *corev1.Pod) netip.Addr {
	if pod == nil || pod.Spec.HostNetwork || podinfo.Ended(pod) {
		return netip.Addr{}
	}
	if addr, _ := netip.ParseAddr(pod.Status.PodIP); addr.Is4() && addr.IsGlobalUnicast() {
		return addr
	}
	return netip.Addr{}
}
