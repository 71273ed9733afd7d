package endpoints

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/podtest"
)

func TestSlicesHoldEachEndpointOnceAndThenRest(t *testing.T) {
	service := podtest.Parse[corev1.Service]("{metadata: {name: web}, spec: {ports: [{targetPort: http}]}}")
	pool := make([]*corev1.Pod, 320)
	for i := range pool {
		pool[i] = podtest.Parse[corev1.Pod]("{metadata: {name: p%[1]d, uid: p%[1]d}, spec: {containers: [{ports: [{name: http, containerPort: %d}]}]}, status: {podIPs: [{ip: 10.0.0.%d}]}}",
			i, 80+i/250, i%200)
	}
	rapid.Check(t, func(t *rapid.T) {
		var have []*discoveryv1.EndpointSlice
		for round := range 3 {
			from := rapid.IntRange(0, len(pool)).Draw(t, "from")
			selected := pool[from:rapid.IntRange(from, len(pool)).Draw(t, "to")]
			want := fromPods(service, selected, func(string) string { return "" })
			p := pack(want, have)
			for i, slice := range p.Create {
				slice.Name = fmt.Sprint(round, "-", i)
			}
			have = slices.Concat(p.Create, p.Update, slices.DeleteFunc(have, func(old *discoveryv1.EndpointSlice) bool {
				return slices.ContainsFunc(slices.Concat(p.Update, p.Delete), func(s *discoveryv1.EndpointSlice) bool { return s.Name == old.Name })
			}))
			var published []string
			for _, slice := range have {
				if len(slice.Endpoints) > sliceSize {
					t.Fatalf("a slice has %d endpoints", len(slice.Endpoints))
				}
				for _, e := range slice.Endpoints {
					published = append(published, e.TargetRef.Name)
				}
			}
			if len(have) == 0 || !slices.Equal(slices.Sorted(slices.Values(published)), slices.Sorted(slices.Values(podtest.Names(selected)))) {
				t.Fatalf("%d slices publish %d endpoints of %d", len(have), len(published), len(selected))
			}
			if again := pack(want, have); len(again.Create)+len(again.Update)+len(again.Delete) > 0 {
				t.Fatalf("a second pass would write %+v", again)
			}
		}
	})
}

func TestTerminatingPodServesButIsNotReady(t *testing.T) {
	pod := podtest.SetReady(&corev1.Pod{}, true, podtest.Epoch)
	new(podtest.World).Delete(pod)
	if c := endpointOf(&corev1.Service{}, pod, "").Conditions; *c.Ready || !*c.Serving || !*c.Terminating {
		t.Errorf("got %v", c.String())
	}
}
