package endpoints

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

type (
	legacyEndpoints = corev1.Endpoints
	legacySubset    = corev1.EndpointSubset
	legacyAddress   = corev1.EndpointAddress
	legacyPort      = corev1.EndpointPort
)

const (
	legacyManagedBy = "endpoints.kubernetes.io/managed-by"
	legacyManager   = "endpoint-controller"
	legacyCapacity  = 1000
)

func isManaged(e *legacyEndpoints) bool { return e.Labels[legacyManagedBy] == legacyManager }

func (r *reconciler) publishLegacy(ctx context.Context, service *corev1.Service, old *legacyEndpoints, groups []*discoveryv1.EndpointSlice) error {
	fill := func(e *legacyEndpoints) {
		e.Labels = maps.Clone(service.Labels)
		metav1.SetMetaDataLabel(&e.ObjectMeta, legacyManagedBy, legacyManager)
		markHeadless(&e.ObjectMeta, service)
		var truncated bool
		if e.Subsets, truncated = subsetsOf(service, groups); truncated {
			metav1.SetMetaDataAnnotation(&e.ObjectMeta, corev1.EndpointsOverCapacity, "truncated")
		} else {
			delete(e.Annotations, corev1.EndpointsOverCapacity)
		}
	}
	if old != nil {
		return r.m.Change(ctx, old, fill)
	}
	e := &legacyEndpoints{Namespace: service.Namespace, Name: service.Name}
	fill(e)
	return r.m.Create(ctx, e)
}

func subsetsOf(service *corev1.Service, groups []*discoveryv1.EndpointSlice) (subsets []legacySubset, truncated bool) {
	room := legacyCapacity
	for _, group := range groups {
		var subset legacySubset
		for _, p := range group.Ports {
			subset.Ports = append(subset.Ports, legacyPort{Name: *p.Name, Port: *p.Port, Protocol: *p.Protocol, AppProtocol: p.AppProtocol})
		}
		if len(subset.Ports) == 0 && len(service.Spec.Ports) > 0 {
			continue
		}
		for _, e := range group.Endpoints {
			address := legacyAddress{IP: e.Addresses[0], Hostname: ptr.Deref(e.Hostname, ""), NodeName: e.NodeName, TargetRef: e.TargetRef}
			switch {
			case !*e.Conditions.Ready && *e.Conditions.Terminating:
				continue
			case room <= 0:
				truncated = true
			case *e.Conditions.Ready:
				subset.Addresses = append(subset.Addresses, address)
			default:
				subset.NotReadyAddresses = append(subset.NotReadyAddresses, address)
			}
			room--
		}
		if len(subset.Addresses)+len(subset.NotReadyAddresses) > 0 {
			subsets = append(subsets, *subset.DeepCopy())
		}
	}
	return subsets, truncated
}

// mirror returns the slices for Endpoints that someone else keeps, which may be nil.
func mirror(e *legacyEndpoints) []*discoveryv1.EndpointSlice {
	if e == nil || e.DeletionTimestamp != nil || e.Labels[discoveryv1.LabelSkipMirror] == "true" {
		return nil
	}
	g := newGroups(e, "Endpoints", managedAsMirror)
	for _, subset := range e.Subsets {
		var ports []discoveryv1.EndpointPort
		for _, p := range subset.Ports {
			ports = append(ports, discoveryv1.EndpointPort{Name: &p.Name, Port: &p.Port, Protocol: &p.Protocol, AppProtocol: p.AppProtocol})
		}
		seen := map[netip.Addr]bool{}
		for i, a := range slices.Concat(subset.Addresses, subset.NotReadyAddresses) {
			if address, err := netip.ParseAddr(a.IP); err == nil && !seen[address] {
				seen[address] = true
				g.add(address, ports, discoveryv1.Endpoint{
					Conditions: discoveryv1.EndpointConditions{Ready: new(i < len(subset.Addresses))},
					Hostname:   unlessEmpty(a.Hostname), NodeName: a.NodeName, TargetRef: a.TargetRef,
				})
			}
		}
	}
	return g.slices
}
