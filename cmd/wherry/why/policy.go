package why

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// To policies, cluster DNS and the built-in ingress are pods in kube-system with these values of one label.
const (
	systemLabel = "k8s-app"
	dnsApp      = "kube-dns"
	ingressApp  = "wherry-ingress"
	dnsPort     = 53
)

func selects(selector *metav1.LabelSelector, set map[string]string) bool {
	if selector == nil {
		return true
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(set))
}

// isolating returns the policies that limit a pod's traffic in one direction.
func (w *world) isolating(pod *corev1.Pod, direction networkingv1.PolicyType) []*networkingv1.NetworkPolicy {
	return only(w.objects, func(p *networkingv1.NetworkPolicy) bool {
		return p.Namespace == pod.Namespace && !pod.Spec.HostNetwork && slices.Contains(p.Spec.PolicyTypes, direction) && selects(&p.Spec.PodSelector, pod.Labels)
	})
}

func policyNames(policies []*networkingv1.NetworkPolicy) string {
	var names []string
	for _, p := range policies {
		names = append(names, nameOf(p))
	}
	return strings.Join(names, ", ")
}

// covers reports whether a rule's ports include one of a pod.
func covers(ports []networkingv1.NetworkPolicyPort, protocol corev1.Protocol, number int32, pod *corev1.Pod) bool {
	return len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
		if ptr.Deref(p.Protocol, corev1.ProtocolTCP) != protocol || p.Port == nil {
			return ptr.Deref(p.Protocol, corev1.ProtocolTCP) == protocol
		}
		first := numberOf(*p.Port, protocol, pod)
		return first <= number && number <= ptr.Deref(p.EndPort, first)
	})
}

// anyPeer reports whether a rule's peers are everyone, or include one that is wanted.
func anyPeer(peers []networkingv1.NetworkPolicyPeer, wanted func(networkingv1.NetworkPolicyPeer) bool) bool {
	return len(peers) == 0 || slices.ContainsFunc(peers, wanted)
}

// closed returns the policies that keep all wanted peers from a port on every one of the pods.
func (w *world) closed(port corev1.ServicePort, pods []*corev1.Pod, wanted func(networkingv1.NetworkPolicyPeer) bool) (policies []*networkingv1.NetworkPolicy) {
	for _, pod := range pods {
		if policies = w.isolating(pod, networkingv1.PolicyTypeIngress); len(policies) == 0 {
			return nil
		}
		for _, policy := range policies {
			for _, rule := range policy.Spec.Ingress {
				if covers(rule.Ports, port.Protocol, numberOf(port.TargetPort, port.Protocol, pod), pod) && anyPeer(rule.From, wanted) {
					return nil
				}
			}
		}
	}
	return policies
}

// blocked finds a port that no client at all may reach.
func (w *world) blocked(port corev1.ServicePort, pods []*corev1.Pod) []Finding {
	policies := w.closed(port, pods, func(peer networkingv1.NetworkPolicyPeer) bool {
		return peer.IPBlock != nil || peer.NamespaceSelector != nil ||
			slices.ContainsFunc(w.livePods(pods[0].Namespace, labels.Everything()), func(p *corev1.Pod) bool { return selects(peer.PodSelector, p.Labels) })
	})
	if len(policies) == 0 {
		return nil
	}
	return found(BlockingPolicy, fmt.Sprintf("no pod may reach port %s of its pods, by %s", &port.TargetPort, policyNames(policies)),
		"Add an ingress rule for the clients and the pods' port: "+kubectl(policies[0], "edit %s", nameOf(policies[0])))
}

// mayBeSystem reports whether a peer can stand for one of the agent's own services. In doubt it can.
func mayBeSystem(app string) func(networkingv1.NetworkPolicyPeer) bool {
	return func(peer networkingv1.NetworkPolicyPeer) bool {
		if peer.IPBlock != nil || peer.NamespaceSelector == nil {
			return peer.IPBlock != nil
		}
		name, byName := peer.NamespaceSelector.MatchLabels[corev1.LabelMetadataName]
		return (!byName || name == metav1.NamespaceSystem) && selects(peer.PodSelector, map[string]string{systemLabel: app})
	}
}

func (w *world) blockedForIngress(port corev1.ServicePort, pods []*corev1.Pod) []Finding {
	policies := w.closed(port, pods, mayBeSystem(ingressApp))
	if len(policies) == 0 {
		return nil
	}
	return found(BlockingPolicy, fmt.Sprintf("the ingress may not reach port %s of the pods, by %s", &port.TargetPort, policyNames(policies)),
		fmt.Sprintf("Allow ingress from the pods in kube-system with the label %s=%s.", systemLabel, ingressApp))
}

// mayResolve reports whether policies let a pod ask cluster DNS.
func mayResolve(policies []*networkingv1.NetworkPolicy) bool {
	server := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{Name: "dns", ContainerPort: dnsPort, Protocol: corev1.ProtocolUDP}}}}}}
	return len(policies) == 0 || slices.ContainsFunc(policies, func(policy *networkingv1.NetworkPolicy) bool {
		return slices.ContainsFunc(policy.Spec.Egress, func(rule networkingv1.NetworkPolicyEgressRule) bool {
			return covers(rule.Ports, corev1.ProtocolUDP, dnsPort, server) && anyPeer(rule.To, mayBeSystem(dnsApp))
		})
	})
}

// notesOn tells what limits an object by design, which is a fault only if the asker did not mean it.
func (w *world) notesOn(obj object) (notes []string) {
	var pods []*corev1.Pod
	switch o := obj.(type) {
	case *corev1.Pod:
		pods = append(pods, o)
	case *corev1.Service:
		if len(o.Spec.Selector) > 0 {
			if pods = w.livePods(o.Namespace, labels.SelectorFromSet(o.Spec.Selector)); len(pods) == 0 {
				return []string{"It has no pod to lead to."}
			}
		}
	case *corev1.Node:
		if o.Spec.Unschedulable {
			return []string{"It is cordoned, and takes no new pod until kubectl uncordon " + o.Name + "."}
		}
	}
	if template := templateOf(obj); template != nil {
		pods = w.livePods(obj.GetNamespace(), labels.SelectorFromSet(template.Labels))
	}
	if len(pods) == 0 {
		return nil
	}
	if policies := w.isolating(pods[0], networkingv1.PolicyTypeIngress); len(policies) > 0 {
		notes = append(notes, "Only the clients that are named in "+policyNames(policies)+" can connect.")
	}
	if policies := w.isolating(pods[0], networkingv1.PolicyTypeEgress); !mayResolve(policies) {
		notes = append(notes, fmt.Sprintf("It cannot look up names: allow UDP and TCP port %d to kube-system in %s.", dnsPort, policyNames(policies)))
	} else if len(policies) > 0 {
		notes = append(notes, "It can connect only to what is named in "+policyNames(policies)+".")
	}
	return notes
}
