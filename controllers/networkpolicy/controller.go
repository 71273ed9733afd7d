// Package networkpolicy publishes the addresses of the pods that NetworkPolicies name, for nodes to enforce.
package networkpolicy

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/netpolicy"
)

// A reconciler works on one group at a time, by its name.
type reconciler struct {
	m          *control.Manager
	c          *control.Controller[string]
	dns        netip.Addr
	namespaces control.Store[*corev1.Namespace]
	nodes      control.Store[*corev1.Node]
	published  control.Store[*discoveryv1.EndpointSlice]
	selected   func(namespace string, selector labels.Selector) []*corev1.Pod
	askers     func(group string) []*networkingv1.NetworkPolicy
	slicesOf   func(group string) []*discoveryv1.EndpointSlice

	mu sync.Mutex
	// followed holds the groups that policies ask for. Each is put here before its members are read, so it misses no change.
	followed map[string]group
}

// Add adds the controller. dns is the address of cluster DNS.
func Add(m *control.Manager, dns netip.Addr) {
	policies, published := m.Cache[*networkingv1.NetworkPolicy](), m.Cache[*discoveryv1.EndpointSlice]()
	pods := m.Cache[*corev1.Pod]()
	r := &reconciler{
		m: m, dns: dns, namespaces: m.Cache[*corev1.Namespace](), nodes: m.Cache[*corev1.Node](), selected: pods.BySelector(),
		published: published, askers: policies.Index("group", groupsAskedFor), slicesOf: published.Index("group", netpolicy.ListedBy), followed: map[string]group{},
	}
	r.c = control.New(m, "network-policy", control.Workers, r.reconcile)
	policies.OnEither(func(policy *networkingv1.NetworkPolicy) { r.enqueue(groupsAskedFor(policy)) })
	published.OnEither(func(s *discoveryv1.EndpointSlice) { r.enqueue(netpolicy.ListedBy(s)) })
	r.namespaces.OnEither(func(namespace *corev1.Namespace) { r.wake(func(g group) bool { return g.covers(namespace) }) })
	r.nodes.OnEither(func(node *corev1.Node) { r.wakeFor(ingressPods(node)...) })
	pods.OnChange(func(old, now *corev1.Pod) {
		if addr := address(now); addr != address(old) || (addr.IsValid() && !maps.Equal(old.Labels, now.Labels)) {
			r.wakeFor(old, now)
		}
	})
}

func groupsAskedFor(policy *networkingv1.NetworkPolicy) (names []string) {
	for _, g := range netpolicy.Groups(policy) {
		names = append(names, g.Name())
	}
	return names
}

func (r *reconciler) enqueue(names []string) {
	for _, name := range names {
		r.c.Enqueue(name)
	}
}

func (r *reconciler) wake(concerns func(group) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, g := range r.followed {
		if concerns(g) {
			r.c.Enqueue(name)
		}
	}
}

// wakeFor takes pods that may be nil. A namespace that the cache lacks wakes its groups when it comes.
func (r *reconciler) wakeFor(pods ...*corev1.Pod) {
	for _, pod := range pods {
		if !address(pod).IsValid() {
			continue
		}
		if namespace := r.namespaces.Get("", pod.Namespace); namespace != nil {
			r.wake(func(g group) bool { return g.covers(namespace) && g.selects(pod) })
		}
	}
}

// follow returns a group, unless no policy asks for it.
func (r *reconciler) follow(name string) (g group, isWanted bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	askers := r.askers(name)
	if len(askers) == 0 {
		delete(r.followed, name)
		return g, false
	}
	if _, known := r.followed[name]; !known {
		asked := netpolicy.Groups(askers[0])
		r.followed[name] = parse(asked[slices.IndexFunc(asked, func(g netpolicy.Group) bool { return g.Name() == name })])
	}
	return r.followed[name], true
}

func (r *reconciler) reconcile(ctx context.Context, name string) (time.Duration, error) {
	var want map[string]*discoveryv1.EndpointSlice
	if g, isWanted := r.follow(name); isWanted {
		want = plan(g, world{Namespaces: r.namespaces.All(), Selected: r.selected, Nodes: r.nodes.All, DNS: r.dns})
	}
	unwanted := slices.DeleteFunc(r.slicesOf(name), func(s *discoveryv1.EndpointSlice) bool { return want[s.Name] != nil })
	return 0, errors.Join(
		control.Each(unwanted, func(s *discoveryv1.EndpointSlice) error { return r.withdraw(ctx, s) }),
		control.Each(slices.Collect(maps.Values(want)), func(s *discoveryv1.EndpointSlice) error { return r.publish(ctx, s) }),
	)
}

// withdraw empties a slice that a finalizer keeps, since nodes would go on admitting its addresses.
func (r *reconciler) withdraw(ctx context.Context, s *discoveryv1.EndpointSlice) error {
	if s.DeletionTimestamp == nil {
		return r.m.Delete(ctx, s, control.Unchanged(s))
	}
	return r.m.Change(ctx, s, func(s *discoveryv1.EndpointSlice) { s.Endpoints = nil })
}

// publish looks for the slice by its name, so that it also mends one which has lost its labels.
func (r *reconciler) publish(ctx context.Context, want *discoveryv1.EndpointSlice) error {
	have := r.published.Get(want.Namespace, want.Name)
	if have == nil {
		return r.m.Create(ctx, want)
	}
	return r.m.Change(ctx, have, func(s *discoveryv1.EndpointSlice) {
		s.Labels, s.Endpoints, s.Ports = labels.Merge(s.Labels, want.Labels), want.Endpoints, want.Ports
	})
}
