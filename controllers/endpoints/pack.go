package endpoints

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

// sliceSize bounds what every node is sent when one endpoint changes.
const sliceSize = 100

// A plan is the writes that make the slices of a Service right.
type plan struct{ Create, Update, Delete []*discoveryv1.EndpointSlice }

// pack fits groups of endpoints into the slices that exist. An endpoint stays in the slice that has it.
func pack(want, have []*discoveryv1.EndpointSlice) plan {
	spare := slices.SortedFunc(slices.Values(have), control.OldestFirst)
	take := func(group *discoveryv1.EndpointSlice, samePorts bool) *discoveryv1.EndpointSlice {
		for i, s := range spare {
			if s.DeletionTimestamp == nil && s.AddressType == group.AddressType && (!samePorts || sameGroup(s, group)) &&
				equality.Semantic.DeepEqual(s.OwnerReferences, group.OwnerReferences) {
				spare = slices.Delete(spare, i, i+1)
				return s
			}
		}
		return nil
	}
	var p plan
	write := func(old, group *discoveryv1.EndpointSlice, endpoints []discoveryv1.Endpoint) {
		slices.SortFunc(endpoints, func(a, b discoveryv1.Endpoint) int { return cmp.Compare(identity(a), identity(b)) })
		slice := *cmp.Or(old, group)
		slice.Labels, slice.Ports, slice.Endpoints = group.Labels, group.Ports, endpoints
		if old == nil {
			p.Create = append(p.Create, slice.DeepCopy())
		} else if !equality.Semantic.DeepEqual(old, &slice) {
			p.Update = append(p.Update, slice.DeepCopy())
		}
	}
	type overflow struct {
		group     *discoveryv1.EndpointSlice
		endpoints []discoveryv1.Endpoint
	}
	var overflows []overflow
	for _, group := range want {
		var homes []*discoveryv1.EndpointSlice
		for s := take(group, true); s != nil; s = take(group, true) {
			homes = append(homes, s)
		}
		contents, rest := distribute(group.Endpoints, homes)
		for i, home := range homes {
			if len(contents[i]) > 0 || (i == 0 && len(group.Endpoints) == 0) {
				write(home, group, contents[i])
			} else {
				p.Delete = append(p.Delete, home)
			}
		}
		for chunk := range slices.Chunk(rest, sliceSize) {
			overflows = append(overflows, overflow{group, chunk})
		}
		if len(homes) == 0 && len(rest) == 0 {
			overflows = append(overflows, overflow{group, nil})
		}
	}
	for _, o := range overflows {
		write(take(o.group, false), o.group, o.endpoints)
	}
	p.Delete = append(p.Delete, slices.DeleteFunc(spare, func(s *discoveryv1.EndpointSlice) bool { return s.DeletionTimestamp != nil })...)
	return p
}

// distribute returns what each slice should hold, and the endpoints for which they have no room.
func distribute(endpoints []discoveryv1.Endpoint, homes []*discoveryv1.EndpointSlice) (contents [][]discoveryv1.Endpoint, rest []discoveryv1.Endpoint) {
	homeOf := map[string]int{}
	for i, home := range homes {
		for _, e := range home.Endpoints {
			homeOf[identity(e)] = i
		}
	}
	contents = make([][]discoveryv1.Endpoint, len(homes))
	for _, e := range endpoints {
		if i, ok := homeOf[identity(e)]; ok {
			contents[i] = append(contents[i], e)
		} else {
			rest = append(rest, e)
		}
	}
	for i := range contents {
		n := min(max(sliceSize-len(contents[i]), 0), len(rest))
		contents[i], rest = append(contents[i], rest[:n]...), rest[n:]
	}
	return contents, rest
}

// identity has more than the address, which pods on the host's network share.
func identity(e discoveryv1.Endpoint) string {
	return strings.Join(e.Addresses, ",") + " " + string(ptr.Deref(e.TargetRef, corev1.ObjectReference{}).UID)
}
