package proxy

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"pgregory.net/rapid"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet/netnstest"
	"wherry.dev/wherry/nodeagent/network/catalog"
	"wherry.dev/wherry/nodeagent/network/nft"
)

var testNetwork = cluster.Network{PodCIDR: netip.MustParsePrefix("10.52.0.0/16"), ServiceCIDR: netip.MustParsePrefix("10.53.0.0/16")}

// drawService returns one that may want the same ports as others, and a slice for it.
func drawService(t *rapid.T, name types.NamespacedName, number int) (*corev1.Service, *discoveryv1.EndpointSlice) {
	meta := metav1.ObjectMeta{
		Namespace: name.Namespace, Name: name.Name, UID: types.UID(name.Name), Labels: map[string]string{discoveryv1.LabelServiceName: name.Name},
	}
	service := &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
		ClusterIP: fmt.Sprint("10.53.1.", number),
		Ports:     []corev1.ServicePort{{Protocol: corev1.ProtocolUDP, Port: rapid.Int32Range(80, 81).Draw(t, "port")}},
	}}
	if rapid.Bool().Draw(t, "balanced") {
		service.Spec.Type, service.Status.Conditions = corev1.ServiceTypeLoadBalancer, []metav1.Condition{{Type: cluster.LoadBalancerCondition}}
	}
	if rapid.Bool().Draw(t, "sticky") {
		service.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: meta, AddressType: discoveryv1.AddressTypeIPv4,
		Ports: []discoveryv1.EndpointPort{{Protocol: new(corev1.ProtocolUDP), Port: new(int32(8080))}},
	}
	for _, pod := range rapid.SliceOfN(rapid.IntRange(2, 5), 0, 3).Draw(t, "pods") {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{fmt.Sprint("10.52.0.", pod)}})
	}
	return service, slice
}

func patch[K comparable, V any](table, before, after map[K]V) {
	for key := range before {
		delete(table, key)
	}
	maps.Copy(table, after)
}

func TestChangesAddUpToAFullPassAndTouchNoOtherService(t *testing.T) {
	if !netnstest.Isolate(t) {
		return
	}
	rapid.Check(t, func(t *rapid.T) {
		must := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		services := cache.NewSharedIndexInformer(nil, &corev1.Service{}, 0, cache.Indexers{})
		endpointSlices := cache.NewSharedIndexInformer(nil, &discoveryv1.EndpointSlice{}, 0, cache.Indexers{})
		known, err := catalog.New(services, endpointSlices, func() {})
		must(err)
		p := New(Options{Cluster: testNetwork, Catalog: known})
		defer p.Close()
		var all []types.NamespacedName
		for _, name := range []string{"a", "b", "c", "d"} {
			all = append(all, types.NamespacedName{Namespace: "default", Name: name})
		}
		table := nft.NewObjects()
		var balanced []string
		for range rapid.IntRange(1, 20).Draw(t, "changes") {
			i := rapid.IntRange(0, len(all)-1).Draw(t, "service")
			service, slice := drawService(t, all[i], i)
			old := known.Service(all[i])
			onlyEndpoints := old != nil && rapid.Bool().Draw(t, "only endpoints")
			must(endpointSlices.GetIndexer().Update(slice))
			switch {
			case onlyEndpoints:
			case rapid.Bool().Draw(t, "deleted"):
				must(services.GetIndexer().Delete(service))
			default:
				must(services.GetIndexer().Update(service))
			}
			p.stageServices(t.Context(), all[i:i+1])
			before, after := p.takeChanges()
			patch(table.Chains, before.Chains, after.Chains)
			patch(table.Sets, before.Sets, after.Sets)
			patch(table.Targets, before.Targets, after.Targets)
			if now, changed := p.Balanced(); changed {
				balanced = now
			}
			for chain := range after.Chains {
				if onlyEndpoints && !strings.Contains(chain, "/"+all[i].String()+"/") {
					t.Fatalf("a change to the endpoints of %s rendered %s", all[i], chain)
				}
			}

			p.stageByAge(t.Context(), all)
			p.takeChanges()
			ports := slices.Concat(slices.Collect(maps.Values(p.served))...)
			if want := render(testNetwork, ports); !reflect.DeepEqual(table, want) {
				t.Fatalf("the changes add up to\n%v\nand a full pass gives\n%v", table.Targets, want.Targets)
			}
			if want := slices.Sorted(maps.Values(p.balanced)); !slices.Equal(balanced, want) {
				t.Fatalf("%v were last reported as balanced, want %v", balanced, want)
			}
			for _, port := range ports {
				for f := range port.Frontends {
					if got, _ := p.endpointsBehind(f); !slices.Equal(got, port.Endpoints) {
						t.Fatalf("flows to %s may lead to %v, want %v", f, got, port.Endpoints)
					}
				}
			}
		}
	})
}
