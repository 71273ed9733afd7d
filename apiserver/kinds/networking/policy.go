package networking

import (
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var policyKind = registry.Kind[*networkingv1.NetworkPolicy]{
	Resource:   "networkpolicies",
	ShortNames: []string{"netpol"},
	Generation: true,
	Default: func(policy *networkingv1.NetworkPolicy) {
		spec := &policy.Spec
		for _, rule := range spec.Ingress {
			defaultPorts(rule.Ports)
		}
		for _, rule := range spec.Egress {
			defaultPorts(rule.Ports)
		}
		if len(spec.PolicyTypes) == 0 {
			spec.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}
			if len(spec.Egress) > 0 {
				spec.PolicyTypes = append(spec.PolicyTypes, networkingv1.PolicyTypeEgress)
			}
		}
	},
	Validate: func(f check.Field, policy *networkingv1.NetworkPolicy) {
		f, spec := f.At("spec"), &policy.Spec
		f.At("podSelector").Selector(&spec.PodSelector)
		f.At("ingress").Each(spec.Ingress, func(f check.Field, rule *networkingv1.NetworkPolicyIngressRule) {
			f.At("ports").Each(rule.Ports, validatePort)
			f.At("from").Each(rule.From, validatePeer)
		})
		f.At("egress").Each(spec.Egress, func(f check.Field, rule *networkingv1.NetworkPolicyEgressRule) {
			f.At("ports").Each(rule.Ports, validatePort)
			f.At("to").Each(rule.To, validatePeer)
		})
		f.At("policyTypes").MaxItems(len(spec.PolicyTypes), 2)
		f.At("policyTypes").Each(spec.PolicyTypes, func(f check.Field, kind *networkingv1.PolicyType) {
			f.Enum(*kind, networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress)
		})
	},
	Row: func(policy *networkingv1.NetworkPolicy) table.Row {
		return table.Row{table.Name(policy), table.Text("Pod-Selector", metav1.FormatLabelSelector(&policy.Spec.PodSelector)), table.Age(policy)}
	},
}

func defaultPorts(ports []networkingv1.NetworkPolicyPort) {
	for i := range ports {
		registry.DefaultPtr(&ports[i].Protocol, corev1.ProtocolTCP)
	}
}

func validatePort(f check.Field, port *networkingv1.NetworkPolicyPort) {
	podspec.ValidateProtocol(f.At("protocol"), *port.Protocol)
	if port.Port != nil {
		f.At("port").PortOrName(*port.Port)
	}
	if port.EndPort != nil && f.At("endPort").Want(port.Port != nil && port.Port.Type == intstr.Int, *port.EndPort, "may only be specified when `port` is a number") {
		f.At("endPort").Between(port.EndPort, port.Port.IntVal, 65535)
	}
}

func validatePeer(f check.Field, peer *networkingv1.NetworkPolicyPeer) {
	members := len(check.Members(peer))
	f.Require(members > 0)
	f.At("podSelector").Selector(peer.PodSelector)
	f.At("namespaceSelector").Selector(peer.NamespaceSelector)
	if peer.IPBlock == nil {
		return
	}
	f.Forbid(members > 1, "may not specify both ipBlock and another peer")
	block := f.At("ipBlock", "cidr").CIDR(peer.IPBlock.CIDR)
	f.At("ipBlock", "except").Each(peer.IPBlock.Except, func(f check.Field, text *string) {
		hole := f.CIDR(*text)
		f.Want(!block.IsValid() || !hole.IsValid() || (block.Contains(hole.Addr()) && hole.Bits() > block.Bits()), *text, "must be a strict subset of `cidr`")
	})
}
