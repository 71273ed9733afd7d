package cluster

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
)

const (
	// IngressClass is the name of the built-in class. Nodes serve it while it exists and names IngressController.
	IngressClass      = "wherry"
	IngressController = "wherry.dev/ingress"

	// IngressNodeLabel is "true" on the nodes that serve it, and so may read its TLS Secrets.
	IngressNodeLabel = "wherry.dev/ingress"

	// IngressAnnotation holds the address at which a Node now listens, if it does.
	IngressAnnotation = "wherry.dev/ingress-address"
)

// IsIngressNode reports whether an administrator, or the default, has chosen a node for ingress.
func IsIngressNode(node *corev1.Node) bool {
	return node != nil && node.Labels[IngressNodeLabel] == "true"
}

// IsBuiltIn reports whether an Ingress is of the built-in class.
func IsBuiltIn(ingress *networkingv1.Ingress) bool {
	if class, ok := ingress.Annotations["kubernetes.io/ingress.class"]; ok {
		return class == IngressClass
	}
	return ingress.Spec.IngressClassName != nil && *ingress.Spec.IngressClassName == IngressClass
}

// IngressSource returns the address from which a node's ingress reaches pods: the first of its range, which
// no pod gets. So NetworkPolicies can tell ingress from the rest of its host.
func IngressSource(node *corev1.Node) netip.Addr {
	prefix, _ := netip.ParsePrefix(node.Spec.PodCIDR)
	return prefix.Masked().Addr()
}
