// Package endpoints publishes where each Service's traffic goes: EndpointSlices and legacy Endpoints from the
// pods that it selects, or for a Service without a selector, slices that mirror its hand-written Endpoints.
package endpoints

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

type reconciler struct {
	m        *control.Manager
	services control.Store[*corev1.Service]
	pods     control.Store[*corev1.Pod]
	nodes    control.Store[*corev1.Node]
	legacy   control.Store[*legacyEndpoints]
	slicesOf func(service string) []*discoveryv1.EndpointSlice
}

// Add adds the controller.
func Add(m *control.Manager) {
	slices := control.Cache[*discoveryv1.EndpointSlice](m)
	r := &reconciler{
		m: m, services: control.Cache[*corev1.Service](m), pods: control.Cache[*corev1.Pod](m),
		nodes: control.Cache[*corev1.Node](m), legacy: control.Cache[*legacyEndpoints](m),
		slicesOf: slices.Index("service", func(slice *discoveryv1.EndpointSlice) []string {
			if !isOurs(slice) {
				return nil
			}
			return []string{serviceOf(slice).String()}
		}),
	}
	c := control.New(m, "endpoints", control.Workers, r.reconcile)
	r.services.OnEither(func(service *corev1.Service) { c.Enqueue(control.KeyOf(service)) })
	r.legacy.OnEither(func(e *legacyEndpoints) { c.Enqueue(control.KeyOf(e)) })
	slices.OnEither(func(slice *discoveryv1.EndpointSlice) {
		if isOurs(slice) {
			c.Enqueue(serviceOf(slice))
		}
	})
	r.pods.OnEither(func(pod *corev1.Pod) {
		if len(addressesOf(pod)) == 0 {
			return
		}
		for _, service := range r.services.In(pod.Namespace) {
			if selects(service, pod) {
				c.Enqueue(control.KeyOf(service))
			}
		}
	})
	r.nodes.OnChange(func(old, now *corev1.Node) {
		if zone(old) != zone(now) {
			control.EnqueueAll(c, r.services.All())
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
	selected := pods.Filter(r.pods.In(key.Namespace), func(pod *corev1.Pod) bool { return selects(service, pod) })
	want := fromPods(service, selected, func(node string) string { return zone(r.nodes.Get("", node)) })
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

func selects(service *corev1.Service, pod *corev1.Pod) bool {
	return len(service.Spec.Selector) > 0 && labels.ValidatedSetSelector(service.Spec.Selector).Matches(labels.Set(pod.Labels))
}

func zone(node *corev1.Node) string {
	if node == nil {
		return ""
	}
	return node.Labels[corev1.LabelTopologyZone]
}
