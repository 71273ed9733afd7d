package proxy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"pgregory.net/rapid"
)

func TestEndpointChoice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all []*discoveryv1.EndpointSlice
		var ready, draining []netip.AddrPort
		localOnly := rapid.Bool().Draw(t, "localOnly")
		for i := range rapid.IntRange(0, 6).Draw(t, "endpoints") {
			addr := netip.MustParseAddrPort(fmt.Sprintf("10.52.0.%d:8080", i+2))
			serving, terminating := rapid.Bool().Draw(t, "serving"), rapid.Bool().Draw(t, "terminating")
			node := rapid.SampledFrom([]string{"here", "there"}).Draw(t, "node")
			slice := &discoveryv1.EndpointSlice{
				AddressType: discoveryv1.AddressTypeIPv4,
				Ports:       []discoveryv1.EndpointPort{{Name: new("other"), Port: new(int32(1))}, {Port: new(int32(8080))}},
				Endpoints: []discoveryv1.Endpoint{{
					Addresses: []string{addr.Addr().String()}, NodeName: &node,
					Conditions: discoveryv1.EndpointConditions{Ready: new(serving && !terminating), Serving: &serving, Terminating: &terminating},
				}},
			}
			all = append(all, slices.Repeat([]*discoveryv1.EndpointSlice{slice}, rapid.IntRange(1, 2).Draw(t, "copies"))...)
			switch {
			case !serving || localOnly && node != "here":
			case terminating:
				draining = append(draining, addr)
			default:
				ready = append(ready, addr)
			}
		}
		want := ready
		if len(want) == 0 {
			want = draining
		}
		p := port{Endpoints: endpointsOf(rapid.Permutation(all).Draw(t, "order"), "", corev1.ProtocolTCP, place{node: "here"})}
		if got := p.usable(localOnly); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestHintsNarrowTheChoiceOnlyWhenAllHaveThem(t *testing.T) {
	// Each endpoint is NODE/ZONE of its hints, and ends in ! if it is terminating. The proxy is at a/east.
	for endpoints, want := range map[string]string{
		"a/east b/east c/west":  "0",
		"b/east c/east d/west":  "01",
		"/east /west":           "0",
		"c/west d/west":         "01",
		"a/east /east /west":    "01",
		"a/east /":              "01",
		"a/east! b/east c/west": "1",
		"a/east! c/west!":       "01",
	} {
		slice := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(80))}}}
		for i, text := range strings.Fields(endpoints) {
			text, terminating := strings.CutSuffix(text, "!")
			node, zone, _ := strings.Cut(text, "/")
			hints := &discoveryv1.EndpointHints{}
			if node != "" {
				hints.ForNodes = []discoveryv1.ForNode{{Name: node}}
			}
			if zone != "" {
				hints.ForZones = []discoveryv1.ForZone{{Name: zone}}
			}
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{fmt.Sprint("10.52.0.", i)}, Hints: hints,
				Conditions: discoveryv1.EndpointConditions{Ready: new(!terminating), Terminating: &terminating},
			})
		}
		var got string
		for _, target := range (port{Endpoints: endpointsOf([]*discoveryv1.EndpointSlice{slice}, "", corev1.ProtocolTCP, place{"a", "east"})}).usable(false) {
			got += fmt.Sprint(target.Addr().As4()[3])
		}
		if got != want {
			t.Errorf("%s: got endpoints %s, want %s", endpoints, got, want)
		}
	}
}

func FuzzHostPortChainNamesReadBack(f *testing.F) {
	f.Add("hostport/wpod0123456789a/UDP/192.0.2.1/53/5353")
	f.Add("hostport/wpod0123456789a/TCP/0.0.0.0/80/8080")
	f.Fuzz(func(t *testing.T, name string) {
		link, first, ok := parseHostPortChain(name)
		p, err := first.port(link, netip.MustParseAddr("10.52.0.2"))
		if !ok || err != nil {
			return
		}
		first.Protocol = p.Protocol
		if _, second, _ := parseHostPortChain(hostPortKind + "/" + p.Name); second != first {
			t.Errorf("%+v was read back as %+v", first, second)
		}
	})
}
