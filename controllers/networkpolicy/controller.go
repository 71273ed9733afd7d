// Package networkpolicy publishes the addresses of the pods that NetworkPolicies name, for nodes to enforce.
package networkpolicy

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/netpolicy"
)

// Add adds the controller. dns is the address of cluster DNS.
func Add(m *control.Manager, dns netip.Addr) {
	policies, published := control.Cache[*networkingv1.NetworkPolicy](m), control.Cache[*discoveryv1.EndpointSlice](m)
	namespaces, pods, nodes := control.Cache[*corev1.Namespace](m), control.Cache[*corev1.Pod](m), control.Cache[*corev1.Node](m)

	c := control.New(m, "network-policy", 1, func(ctx context.Context, _ struct{}) (time.Duration, error) {
		want := plan(world{Policies: policies.All(), Namespaces: namespaces.All(), PodsIn: pods.In, Nodes: nodes.All(), DNS: dns})
		have := slices.DeleteFunc(published.In(metav1.NamespaceSystem), func(s *discoveryv1.EndpointSlice) bool { return !isOurs(s) })
		changing := control.Each(have, func(s *discoveryv1.EndpointSlice) error {
			wanted := want[s.Name]
			if wanted == nil {
				return m.Delete(ctx, s)
			}
			return control.Change(ctx, m, s, func(s *discoveryv1.EndpointSlice) { s.Endpoints, s.Ports = wanted.Endpoints, wanted.Ports })
		})
		for _, s := range have {
			delete(want, s.Name)
		}
		return 0, errors.Join(changing, control.Each(slices.Collect(maps.Values(want)), func(s *discoveryv1.EndpointSlice) error { return m.Create(ctx, s) }))
	})

	policies.OnEither(func(*networkingv1.NetworkPolicy) { c.Enqueue(struct{}{}) })
	namespaces.OnEither(func(*corev1.Namespace) { c.Enqueue(struct{}{}) })
	nodes.OnEither(func(node *corev1.Node) {
		if cluster.IsIngressNode(node) {
			c.Enqueue(struct{}{})
		}
	})
	published.OnEither(func(s *discoveryv1.EndpointSlice) {
		if isOurs(s) {
			c.Enqueue(struct{}{})
		}
	})
	pods.OnChange(func(old, now *corev1.Pod) {
		if addr := address(now); (addr != address(old) || (addr.IsValid() && !maps.Equal(old.Labels, now.Labels))) && len(policies.All()) > 0 {
			c.Enqueue(struct{}{})
		}
	})
}

func isOurs(s *discoveryv1.EndpointSlice) bool {
	return s.Namespace == metav1.NamespaceSystem && s.Labels[netpolicy.GroupLabel] != ""
}
