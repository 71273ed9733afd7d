// Package loadbalancer gives Services of type LoadBalancer the addresses of the nodes that serve them.
package loadbalancer

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

// Add adds the controller. One that is not enabled only takes back what it had given.
func Add(m *control.Manager, enabled bool) {
	services, nodes := m.Cache[*corev1.Service](), m.Cache[*corev1.Node]()
	c := control.For(m, "load-balancer", services, func(ctx context.Context, service *corev1.Service) (time.Duration, error) {
		return 0, m.ChangeStatus(ctx, service, func(service *corev1.Service) {
			if enabled && isOurs(service) {
				publish(service, nodes.All())
			} else {
				withdraw(service)
			}
		})
	})
	nodes.OnChange(func(old, now *corev1.Node) {
		if offerOf(old) != offerOf(now) {
			control.EnqueueAll(c, slices.DeleteFunc(services.All(), func(s *corev1.Service) bool { return !isTaken(s) }))
		}
	})
}

// An offer is what a node can serve, and where.
type offer struct{ address, services string }

func offerOf(node *corev1.Node) offer {
	if node == nil || metav1.HasLabel(node.ObjectMeta, corev1.LabelNodeExcludeBalancers) {
		return offer{}
	}
	address, services, _ := strings.Cut(node.Annotations[cluster.BalancedAnnotation], ",")
	if addr, _ := netip.ParseAddr(address); cluster.IsReady(node) && addr.Is4() {
		return offer{address, services}
	}
	return offer{}
}

func isTaken(service *corev1.Service) bool {
	return meta.FindStatusCondition(service.Status.Conditions, cluster.LoadBalancerCondition) != nil
}

// isOurs is false for a Service that asks for another balancer, or that has an address from one.
func isOurs(service *corev1.Service) bool {
	addresses := service.Status.LoadBalancer.Ingress
	return service.Spec.Type == corev1.ServiceTypeLoadBalancer && service.Spec.LoadBalancerClass == nil &&
		(len(addresses) == 0 || isTaken(service) && !slices.ContainsFunc(addresses, func(a corev1.LoadBalancerIngress) bool { return !isNodeAddress(a) }))
}

// isNodeAddress tells ours by their mode. With it, other nodes send a connection to the address itself,
// and so take no part of what its host serves.
func isNodeAddress(a corev1.LoadBalancerIngress) bool {
	return ptr.Deref(a.IPMode, "") == corev1.LoadBalancerIPModeProxy
}

func publish(service *corev1.Service, nodes []*corev1.Node) {
	var addresses []corev1.LoadBalancerIngress
	for _, node := range slices.SortedFunc(slices.Values(nodes), control.ByName) {
		o, asked := offerOf(node), service.Spec.LoadBalancerIP
		if strings.Contains(o.services, string(service.UID)) && (asked == "" || asked == o.address) {
			addresses = append(addresses, corev1.LoadBalancerIngress{IP: o.address, IPMode: new(corev1.LoadBalancerIPModeProxy)})
		}
	}
	condition := metav1.Condition{Type: cluster.LoadBalancerCondition, Status: metav1.ConditionTrue, Reason: "ServedByNodes", ObservedGeneration: service.Generation}
	if len(addresses) == 0 {
		condition.Status, condition.Reason = metav1.ConditionFalse, "WaitingForNodes"
		condition.Message = "No ready node has opened all its ports; a PortUnavailable Event names each that is taken."
		if service.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
			condition.Message += " Only a node with a ready pod counts."
		}
		if service.Spec.LoadBalancerIP != "" {
			condition.Message += " Only a node whose address is spec.loadBalancerIP counts."
		}
	}
	service.Status.LoadBalancer.Ingress = addresses
	meta.SetStatusCondition(&service.Status.Conditions, condition)
}

func withdraw(service *corev1.Service) {
	if meta.RemoveStatusCondition(&service.Status.Conditions, cluster.LoadBalancerCondition) {
		service.Status.LoadBalancer.Ingress = slices.DeleteFunc(service.Status.LoadBalancer.Ingress, isNodeAddress)
	}
}
