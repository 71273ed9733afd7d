package controllers_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/netpolicy"
	"wherry.dev/wherry/wherrytest"
)

func TestAPolicysPeersFollowEachThingThatTheyDependOn(t *testing.T) {
	t.Parallel()
	s := newSpaceIn(t, wherrytest.Start(t, wherrytest.WithNodes(1)))
	system := space{T: t, api: s.api, name: metav1.NamespaceSystem}
	published := func() []*discoveryv1.EndpointSlice {
		return list[*discoveryv1.EndpointSlice](system, client.HasLabels{netpolicy.GroupLabel})
	}
	awaitPeers := func(want ...string) {
		t.Helper()
		awaitEqual(s, want, func() (got []string) {
			for _, slice := range published() {
				for _, e := range slice.Endpoints {
					got = append(got, e.Addresses...)
				}
			}
			return slices.Sorted(slices.Values(got))
		})
	}
	const from = "spec: {ingress: [{from: [%s]}]}"
	near := create[*networkingv1.NetworkPolicy](s, "near", from, "{podSelector: {matchLabels: {app: web}}}")
	twin := create[*networkingv1.NetworkPolicy](s, "twin", from, "{podSelector: {matchLabels: {app: web}}}")
	pod := create[*corev1.Pod](s, "web", "{metadata: {labels: {app: web}}, "+plainPod+"}")
	addr := s.awaitPods(1)[0].Status.PodIP
	awaitPeers(addr)
	s.delete(published()[0])
	awaitPeers(addr)
	edit(system, published()[0].Name, func(slice *discoveryv1.EndpointSlice) { slice.Labels, slice.Finalizers = nil, []string{hold} })
	awaitPeers(addr)
	s.delete(twin)
	edit(s, "web", func(pod *corev1.Pod) { pod.Labels = nil })
	awaitPeers()
	edit(s, "web", func(pod *corev1.Pod) { pod.Labels = map[string]string{"app": "web"} })
	awaitPeers(addr)
	edit(system, published()[0].Name, func(slice *discoveryv1.EndpointSlice) { slice.Finalizers = nil })
	awaitPeers(addr)
	s.delete(near)
	awaitPeers()

	create[*networkingv1.NetworkPolicy](s, "far", from, "{namespaceSelector: {matchLabels: {trusted: 'yes'}}}, "+
		"{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: wherry-ingress}}}")
	for _, trusted := range []string{"yes", "no", "yes"} {
		edit(s, s.name, func(namespace *corev1.Namespace) { namespace.Labels["trusted"] = trusted })
		awaitPeers(map[string][]string{"yes": {addr}}[trusted]...)
	}
	s.delete(pod)
	awaitPeers()
	node := list[*corev1.Node](s)[0]
	edit(s, node.Name, func(node *corev1.Node) { node.Labels[cluster.IngressNodeLabel] = "true" })
	awaitPeers(cluster.IngressSource(node).String())
}
