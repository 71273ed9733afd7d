package networkpolicy

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"

	"wherry.dev/wherry/internal/netpolicy"
)

func TestAPeerStandsForExactlyItsLivePods(t *testing.T) {
	colour := rapid.SampledFrom([]string{"red", "blue"})
	painted := func(colour string) map[string]string { return map[string]string{"colour": colour} }
	rapid.Check(t, func(t *rapid.T) {
		var peer networkingv1.NetworkPolicyPeer
		podColour, namespaceColour := rapid.Ptr(colour, true).Draw(t, "pods"), rapid.Ptr(colour, true).Draw(t, "namespaces")
		if podColour != nil {
			peer.PodSelector = &metav1.LabelSelector{MatchLabels: painted(*podColour)}
		}
		if namespaceColour != nil {
			peer.NamespaceSelector = &metav1.LabelSelector{MatchLabels: painted(*namespaceColour)}
		}
		pods := map[string][]*corev1.Pod{}
		w := world{DNS: netip.MustParseAddr("10.53.0.10"), Selected: func(namespace string, selector labels.Selector) []*corev1.Pod {
			return slices.DeleteFunc(slices.Clone(pods[namespace]), func(pod *corev1.Pod) bool { return !selector.Matches(labels.Set(pod.Labels)) })
		}}
		policy := &networkingv1.NetworkPolicy{Namespace: "home", Spec: networkingv1.NetworkPolicySpec{
			PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress},
			Ingress:     []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{peer}}},
		}}
		var want, got []string
		for n, name := range []string{"home", "away", "elsewhere"} {
			namespace := &corev1.Namespace{Name: name, Labels: painted(colour.Draw(t, name))}
			w.Namespaces = append(w.Namespaces, namespace)
			inScope := name == "home" && podColour != nil
			if namespaceColour != nil {
				inScope = namespace.Labels["colour"] == *namespaceColour
			}
			for i := range rapid.IntRange(0, 5).Draw(t, "count") {
				pod := &corev1.Pod{Labels: painted(colour.Draw(t, "pod"))}
				pod.Spec.HostNetwork, pod.Status.PodIP = rapid.Bool().Draw(t, "host"), fmt.Sprintf("10.52.%d.%d", i, n+2)
				pod.Status.Phase = rapid.SampledFrom([]corev1.PodPhase{corev1.PodRunning, corev1.PodFailed}).Draw(t, "phase")
				pods[name] = append(pods[name], pod)
				if inScope && (podColour == nil || pod.Labels["colour"] == *podColour) && !pod.Spec.HostNetwork && pod.Status.Phase == corev1.PodRunning {
					want = append(want, pod.Status.PodIP)
				}
			}
		}
		for _, g := range netpolicy.Groups(policy) {
			for _, slice := range plan(parse(g), w) {
				for _, endpoint := range slice.Endpoints {
					got = append(got, endpoint.Addresses...)
				}
			}
		}
		slices.Sort(got)
		if slices.Sort(want); !slices.Equal(got, want) {
			t.Errorf("published %v, want %v", got, want)
		}
	})
}
