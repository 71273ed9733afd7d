// Package ingress keeps the built-in IngressClass, and gives its Ingresses the addresses of the nodes that serve them.
package ingress

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

type controller struct {
	m         *control.Manager
	classes   control.Store[*networkingv1.IngressClass]
	ingresses control.Store[*networkingv1.Ingress]
	nodes     control.Store[*corev1.Node]

	enabled bool
}

// Add adds the controller. A server's node serves unless its label says otherwise.
// One that is not enabled only takes back what it had made.
func Add(m *control.Manager, enabled bool) {
	r := controller{
		m: m, enabled: enabled,
		classes: m.Cache[*networkingv1.IngressClass](), ingresses: m.Cache[*networkingv1.Ingress](), nodes: m.Cache[*corev1.Node](),
	}
	c := control.New(m, "ingress", 1, func(ctx context.Context, _ struct{}) (time.Duration, error) {
		return 0, errors.Join(r.keepClass(ctx), r.labelServers(ctx), r.publish(ctx))
	})
	r.classes.OnEither(func(*networkingv1.IngressClass) { c.Enqueue(struct{}{}) })
	r.ingresses.OnEither(func(*networkingv1.Ingress) { c.Enqueue(struct{}{}) })
	r.nodes.OnEither(func(node *corev1.Node) {
		if metav1.HasLabel(node.ObjectMeta, cluster.ServerLabel) || cluster.IsIngressNode(node) {
			c.Enqueue(struct{}{})
		}
	})
	c.Enqueue(struct{}{})
}

func (r controller) keepClass(ctx context.Context) error {
	mark := func(class *networkingv1.IngressClass) {
		yields := slices.ContainsFunc(r.classes.All(), func(other *networkingv1.IngressClass) bool {
			return other.Name != class.Name && other.Annotations[networkingv1.AnnotationIsDefaultIngressClass] == "true"
		})
		metav1.SetMetaDataAnnotation(&class.ObjectMeta, networkingv1.AnnotationIsDefaultIngressClass, strconv.FormatBool(!yields))
	}
	switch class := r.classes.Get("", cluster.IngressClass); {
	case class == nil && r.enabled:
		class = &networkingv1.IngressClass{Name: cluster.IngressClass, Spec: networkingv1.IngressClassSpec{Controller: cluster.IngressController}}
		mark(class)
		return r.m.Create(ctx, class)
	case class == nil || class.Spec.Controller != cluster.IngressController:
		return nil
	case r.enabled:
		return r.m.Change(ctx, class, mark)
	default:
		return r.m.Delete(ctx, class)
	}
}

func (r controller) labelServers(ctx context.Context) error {
	undecided := slices.DeleteFunc(r.nodes.All(), func(node *corev1.Node) bool {
		return !r.enabled || !metav1.HasLabel(node.ObjectMeta, cluster.ServerLabel) || metav1.HasLabel(node.ObjectMeta, cluster.IngressNodeLabel)
	})
	return control.Each(undecided, func(node *corev1.Node) error {
		return r.m.Change(ctx, node, func(node *corev1.Node) { metav1.SetMetaDataLabel(&node.ObjectMeta, cluster.IngressNodeLabel, "true") })
	})
}

func (r controller) publish(ctx context.Context) error {
	if class := r.classes.Get("", cluster.IngressClass); class != nil && class.Spec.Controller != cluster.IngressController {
		return nil
	}
	var addresses []networkingv1.IngressLoadBalancerIngress
	for _, node := range slices.SortedFunc(slices.Values(r.nodes.All()), control.ByName) {
		if addr, _ := netip.ParseAddr(node.Annotations[cluster.IngressAnnotation]); addr.Is4() && cluster.IsIngressNode(node) && cluster.IsReady(node) {
			addresses = append(addresses, networkingv1.IngressLoadBalancerIngress{IP: addr.String()})
		}
	}
	ours := slices.DeleteFunc(r.ingresses.All(), func(ingress *networkingv1.Ingress) bool { return !cluster.IsBuiltIn(ingress) })
	return control.Each(ours, func(ingress *networkingv1.Ingress) error {
		return r.m.ChangeStatus(ctx, ingress, func(ingress *networkingv1.Ingress) { ingress.Status.LoadBalancer.Ingress = slices.Clone(addresses) })
	})
}
