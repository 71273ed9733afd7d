package controllers_test

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/wherrytest"
)

// published returns every endpoint of the namespace's slices as "address:port ready".
func (s space) published() (all []string) {
	for _, slice := range list[*discoveryv1.EndpointSlice](s) {
		for _, e := range slice.Endpoints {
			for _, port := range slice.Ports {
				all = append(all, fmt.Sprintf("%s:%d %t", e.Addresses[0], *port.Port, *e.Conditions.Ready))
			}
		}
	}
	slices.SortFunc(all, func(a, b string) int { return len(a) - len(b) })
	return all
}

func TestServiceFollowsItsPods(t *testing.T) {
	s := newSpace(t)
	service := create[*corev1.Service](s, "web", "spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}")
	awaitEqual(s, 1, func() int { return len(list[*discoveryv1.EndpointSlice](s)) })
	const pod = "{metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: %s, ports: [{name: http, containerPort: %d}]}]}}"
	create[*corev1.Pod](s, "good", pod, "web", 1)
	create[*corev1.Pod](s, "bad", pod, "unready", 22222)
	hasIP := func(pod *corev1.Pod) bool { return pod.Status.PodIP != "" }
	good, bad := await(s, "good", "to run", hasIP), await(s, "bad", "to run", hasIP)
	awaitEqual(s, []string{good.Status.PodIP + ":1 true", bad.Status.PodIP + ":22222 false"}, s.published)
	await(s, "web", "to list both", func(e *corev1.Endpoints) bool { return len(e.Subsets) == 2 })

	s.delete(good)
	awaitEqual(s, []string{bad.Status.PodIP + ":22222 false"}, s.published)
	s.delete(service)
	awaitGone[*corev1.Endpoints](s, "web")
	awaitEqual(s, 0, func() int { return len(list[*discoveryv1.EndpointSlice](s)) })
}

func TestEndpointsFollowTheZoneOfTheirNode(t *testing.T) {
	t.Parallel()
	s := newSpaceIn(t, wherrytest.Start(t, wherrytest.WithNodes(1)))
	zones := func() (all []string) {
		for _, slice := range list[*discoveryv1.EndpointSlice](s) {
			for _, e := range slice.Endpoints {
				all = append(all, ptr.Deref(e.Zone, "none"))
			}
		}
		return all
	}
	create[*corev1.Service](s, "web", "spec: {selector: {app: web}, ports: [{port: 80}]}")
	create[*corev1.Pod](s, "web", "{metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: web}]}}")
	awaitEqual(s, []string{"none"}, zones)
	edit(s, "node-1", func(node *corev1.Node) { node.Labels[corev1.LabelTopologyZone] = "north" })
	awaitEqual(s, []string{"north"}, zones)
}

func TestHandWrittenEndpointsAreMirrored(t *testing.T) {
	s := newSpace(t)
	create[*corev1.Service](s, "db", "spec: {ports: [{port: 5432}]}")
	e := create[*corev1.Endpoints](s, "db", "subsets: [{addresses: [{ip: 192.0.2.1}], ports: [{port: 5432}]}]")
	awaitEqual(s, []string{"192.0.2.1:5432 true"}, s.published)
	edit(s, "db", func(e *corev1.Endpoints) { e.Subsets[0].Addresses[0].IP = "192.0.2.2" })
	awaitEqual(s, []string{"192.0.2.2:5432 true"}, s.published)
	s.delete(e)
	awaitEqual(s, nil, s.published)
}
