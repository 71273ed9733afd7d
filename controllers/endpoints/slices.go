package endpoints

import (
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

const (
	managedFromPods = "endpointslice-controller.k8s.io"
	managedAsMirror = "endpointslicemirroring-controller.k8s.io"
)

func isOurs(slice *discoveryv1.EndpointSlice) bool {
	by := slice.Labels[discoveryv1.LabelManagedBy]
	return by == managedFromPods || by == managedAsMirror
}

func serviceOf(slice *discoveryv1.EndpointSlice) control.Key {
	return control.Key{Namespace: slice.Namespace, Name: slice.Labels[discoveryv1.LabelServiceName]}
}

// groups gathers endpoints into slices of any size, one for each address type and list of ports.
type groups struct {
	meta   metav1.ObjectMeta
	slices []*discoveryv1.EndpointSlice
}

func newGroups(owner metav1.Object, kind, manager string) *groups {
	g := &groups{meta: metav1.ObjectMeta{
		Namespace: owner.GetNamespace(), GenerateName: owner.GetName() + "-", Labels: maps.Clone(owner.GetLabels()),
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind(kind))},
	}}
	metav1.SetMetaDataLabel(&g.meta, discoveryv1.LabelServiceName, owner.GetName())
	metav1.SetMetaDataLabel(&g.meta, discoveryv1.LabelManagedBy, manager)
	return g
}

func (g *groups) add(address netip.Addr, ports []discoveryv1.EndpointPort, e discoveryv1.Endpoint) {
	group := &discoveryv1.EndpointSlice{ObjectMeta: g.meta, AddressType: discoveryv1.AddressTypeIPv4, Ports: ports}
	if !address.Is4() {
		group.AddressType = discoveryv1.AddressTypeIPv6
	}
	if i := slices.IndexFunc(g.slices, func(s *discoveryv1.EndpointSlice) bool { return sameGroup(s, group) }); i >= 0 {
		group = g.slices[i]
	} else {
		g.slices = append(g.slices, group)
	}
	e.Addresses = []string{address.String()}
	group.Endpoints = append(group.Endpoints, e)
}

func sameGroup(a, b *discoveryv1.EndpointSlice) bool {
	return a.AddressType == b.AddressType && equality.Semantic.DeepEqual(a.Ports, b.Ports)
}

func addressesOf(pod *corev1.Pod) (addresses []netip.Addr) {
	for _, ip := range pod.Status.PodIPs {
		if address, err := netip.ParseAddr(ip.IP); err == nil && address.Is4() {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func fromPods(service *corev1.Service, selected []*corev1.Pod, zoneOf func(node string) string) []*discoveryv1.EndpointSlice {
	g := newGroups(service, "Service", managedFromPods)
	markHeadless(&g.meta, service)
	for _, pod := range slices.SortedFunc(slices.Values(selected), control.ByName) {
		if addresses := addressesOf(pod); len(addresses) > 0 && !podinfo.Ended(pod) {
			g.add(addresses[0], portsOf(service, pod), endpointOf(service, pod, zoneOf(pod.Spec.NodeName)))
		}
	}
	if len(g.slices) == 0 { // An empty slice tells clients that the Service was looked at.
		return []*discoveryv1.EndpointSlice{{ObjectMeta: g.meta, AddressType: discoveryv1.AddressTypeIPv4}}
	}
	return g.slices
}

func markHeadless(meta *metav1.ObjectMeta, service *corev1.Service) {
	if delete(meta.Labels, corev1.IsHeadlessService); service.Spec.ClusterIP == corev1.ClusterIPNone {
		metav1.SetMetaDataLabel(meta, corev1.IsHeadlessService, "")
	}
}

func endpointOf(service *corev1.Service, pod *corev1.Pod, zone string) discoveryv1.Endpoint {
	serving, terminating := pods.Ready(pod), pod.DeletionTimestamp != nil
	e := discoveryv1.Endpoint{
		Conditions: discoveryv1.EndpointConditions{
			Ready: new(service.Spec.PublishNotReadyAddresses || (serving && !terminating)), Serving: &serving, Terminating: &terminating,
		},
		TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
		NodeName:  unlessEmpty(pod.Spec.NodeName), Zone: unlessEmpty(zone),
	}
	if pod.Spec.Subdomain == service.Name {
		e.Hostname = unlessEmpty(pod.Spec.Hostname)
	}
	var hints discoveryv1.EndpointHints
	distribution := ptr.Deref(service.Spec.TrafficDistribution, "")
	if distribution != "" && zone != "" {
		hints.ForZones, e.Hints = []discoveryv1.ForZone{{Name: zone}}, &hints
	}
	if distribution == corev1.ServiceTrafficDistributionPreferSameNode && e.NodeName != nil {
		hints.ForNodes, e.Hints = []discoveryv1.ForNode{{Name: *e.NodeName}}, &hints
	}
	return e
}

func unlessEmpty(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

// portsOf leaves out a port whose name the pod does not have.
func portsOf(service *corev1.Service, pod *corev1.Pod) (ports []discoveryv1.EndpointPort) {
	for _, port := range service.Spec.Ports {
		number := port.TargetPort.IntVal
		if port.TargetPort.Type == intstr.String {
			number = podinfo.NamedPort(pod, port.TargetPort.StrVal, port.Protocol)
		}
		if number != 0 {
			ports = append(ports, discoveryv1.EndpointPort{Name: &port.Name, Port: &number, Protocol: &port.Protocol, AppProtocol: port.AppProtocol})
		}
	}
	return ports
}
