// Package endpoints publishes where each Service's traffic goes: EndpointSlices and legacy Endpoints from the
// pods that it selects, or for a Service without a selector, slices that mirror its hand-written Endpoints.
package endpoints

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

type reconciler struct {
	m        *control.Manager
	services control.Store[*corev1.Service]
	selected func(namespace string, selector labels.Selector) []*corev1.Pod
	nodes    control.Store[*corev1.Node]
	legacy   control.Store[*legacyEndpoints]
	slicesOf func(service string) []*discoveryv1.EndpointSlice
}

// Add adds the controller.
func Add(m *control.Manager) {
	published, all := m.Cache[*discoveryv1.EndpointSlice](), m.Cache[*corev1.Pod]()
	r := &reconciler{
		m: m, services: m.Cache[*corev1.Service](), selected: all.BySelector(),
		nodes: m.Cache[*corev1.Node](), legacy: m.Cache[*legacyEndpoints](),
		slicesOf: published.Index("service", func(slice *discoveryv1.EndpointSlice) []string {
			if !isOurs(slice) {
				return nil
			}
			return []string{serviceOf(slice).String()}
		}),
	}
	c := control.New(m, "endpoints", control.Workers, r.reconcile)
	r.services.OnEither(func(service *corev1.Service) { c.Enqueue(control.KeyOf(service)) })
	r.legacy.OnEither(func(e *legacyEndpoints) { c.Enqueue(control.KeyOf(e)) })
	published.OnEither(func(slice *discoveryv1.EndpointSlice) {
		if isOurs(slice) {
			c.Enqueue(serviceOf(slice))
		}
	})
	selecting := r.services.Selecting(func(service *corev1.Service) *metav1.LabelSelector {
		if len(service.Spec.Selector) == 0 {
			return nil
		}
		return &metav1.LabelSelector{MatchLabels: service.Spec.Selector}
	})
	wakeSelecting := func(pod *corev1.Pod) {
		if len(addressesOf(pod)) > 0 {
			control.EnqueueAll(c, selecting(pod))
		}
	}
	all.OnEither(wakeSelecting)
	onNode := pods.ByNode(all)
	r.nodes.OnChange(func(old, now *corev1.Node) {
		if zone(old) != zone(now) {
			for _, pod := range onNode(cmp.Or(old, now).Name) {
				wakeSelecting(pod)
			}
		}
	})
}

func (r *reconciler) reconcile(ctx context.Context, key control.Key) (time.Duration, error) {
	service, legacy := r.services.Get(key.Namespace, key.Name), r.legacy.Get(key.Namespace, key.Name)
	have := r.slicesOf(key.String())
	switch {
	case service == nil && legacy != nil && isManaged(legacy):
		return 0, r.m.Delete(ctx, legacy)
	case service == nil || service.Spec.Type == corev1.ServiceTypeExternalName:
		return 0, r.apply(ctx, pack(nil, have))
	case len(service.Spec.Selector) == 0:
		return 0, r.apply(ctx, pack(mirror(legacy), have))
	}
	want := fromPods(service, r.selected(key.Namespace, selectorOf(service)), func(node string) string { return zone(r.nodes.Get("", node)) })
	p := pack(want, have)
	if service.DeletionTimestamp != nil { // The garbage collector may be removing the slices.
		p.Create = nil
	}
	return 0, errors.Join(r.apply(ctx, p), r.publishLegacy(ctx, service, legacy, want))
}

// apply adds before it takes away, so that no endpoint is missing in between.
func (r *reconciler) apply(ctx context.Context, p plan) error {
	err := control.Each(p.Create, func(slice *discoveryv1.EndpointSlice) error { return r.m.Create(ctx, slice) })
	if err == nil {
		err = control.Each(p.Update, func(slice *discoveryv1.EndpointSlice) error { return r.m.Update(ctx, slice) })
	}
	if err == nil {
		err = control.Each(p.Delete, func(slice *discoveryv1.EndpointSlice) error { return r.m.Delete(ctx, slice) })
	}
	if err != nil {
		return fmt.Errorf("writing EndpointSlices: %w", err)
	}
	return nil
}

func selectorOf(service *corev1.Service) labels.Selector {
	return labels.SelectorFromValidatedSet(service.Spec.Selector)
}

func zone(node *corev1.Node) string {
	if node == nil {
		return ""
	}
	return node.Labels[corev1.LabelTopologyZone]
}
