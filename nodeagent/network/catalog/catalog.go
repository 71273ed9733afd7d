// Package catalog is the node's view of Services and their EndpointSlices, indexed for the proxy and DNS.
package catalog

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

const (
	byNamespace = "catalog/namespace"
	byAddress   = "catalog/address"
	byService   = "catalog/service"
	byAlias     = "catalog/alias"
)

// Catalog reads from informers. What it returns is shared, and must not be changed.
type Catalog struct {
	services, slices cache.Indexer
	synced           []cache.DoneChecker
	notify           func()

	mu      sync.Mutex
	changed map[types.NamespacedName]struct{}
}

// New registers with the two informers. It calls notify, which must not block, when Changed has news.
func New(services, endpointSlices cache.SharedIndexInformer, notify func()) (*Catalog, error) {
	c := &Catalog{services: services.GetIndexer(), slices: endpointSlices.GetIndexer(), notify: notify}
	err := errors.Join(
		services.AddIndexers(cache.Indexers{
			byNamespace: cache.MetaNamespaceIndexFunc,
			byAlias:     index(aliases),
			byAddress:   index(func(s *corev1.Service) []string { return []string{s.Spec.ClusterIP} }),
		}),
		endpointSlices.AddIndexers(cache.Indexers{
			byService: index(func(s *discoveryv1.EndpointSlice) []string { return []string{ServiceOf(s).String()} }),
			byAddress: index(headlessAddresses),
		}),
	)
	if err != nil {
		return nil, fmt.Errorf("indexing Services and EndpointSlices: %w", err)
	}
	for _, informer := range []cache.SharedIndexInformer{services, endpointSlices} {
		registration, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    c.touch,
			UpdateFunc: func(old, now any) { c.touch(old); c.touch(now) },
			DeleteFunc: c.touch,
		})
		if err != nil {
			return nil, fmt.Errorf("watching Services and EndpointSlices: %w", err)
		}
		c.synced = append(c.synced, registration.HasSyncedChecker())
	}
	return c, nil
}

func index[T any](keys func(T) []string) cache.IndexFunc {
	return func(object any) ([]string, error) { return keys(object.(T)), nil }
}

// headlessAddresses leaves out the slices of other Services, whose endpoints have no names.
func headlessAddresses(slice *discoveryv1.EndpointSlice) []string {
	var addresses []string
	_, headless := slice.Labels[corev1.IsHeadlessService]
	for _, e := range slice.Endpoints {
		if headless || e.Hostname != nil {
			addresses = append(addresses, e.Addresses...)
		}
	}
	return addresses
}

// ServiceOf names the Service to which a slice belongs.
func ServiceOf(slice *discoveryv1.EndpointSlice) types.NamespacedName {
	return types.NamespacedName{Namespace: slice.Namespace, Name: slice.Labels[discoveryv1.LabelServiceName]}
}

func (c *Catalog) touch(object any) {
	var name types.NamespacedName
	switch object := object.(type) {
	case cache.DeletedFinalStateUnknown:
		c.touch(object.Obj)
		return
	case *corev1.Service:
		name = types.NamespacedName{Namespace: object.Namespace, Name: object.Name}
	case *discoveryv1.EndpointSlice:
		name = ServiceOf(object)
	}
	c.mu.Lock()
	if c.changed == nil {
		c.changed = map[types.NamespacedName]struct{}{}
	}
	c.changed[name] = struct{}{}
	c.mu.Unlock()
	c.notify()
}

// Wait returns once every object of the first listing is known, or with ctx's error.
func (c *Catalog) Wait(ctx context.Context) error {
	for _, checker := range c.synced {
		select {
		case <-checker.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Changed returns the Services that have changed, or whose slices have, since the last call.
func (c *Catalog) Changed() []types.NamespacedName {
	c.mu.Lock()
	defer c.mu.Unlock()
	names := slices.Collect(maps.Keys(c.changed))
	c.changed = nil
	return names
}

// Service returns a Service, or nil.
func (c *Catalog) Service(name types.NamespacedName) *corev1.Service {
	object, _, _ := c.services.GetByKey(name.String())
	service, _ := object.(*corev1.Service)
	return service
}

// Slices returns the slices of a Service.
func (c *Catalog) Slices(name types.NamespacedName) []*discoveryv1.EndpointSlice {
	return lookup[*discoveryv1.EndpointSlice](c.slices, byService, name.String())
}

// ServicesIn returns the Services of a namespace.
func (c *Catalog) ServicesIn(namespace string) []*corev1.Service {
	return lookup[*corev1.Service](c.services, byNamespace, namespace)
}

// ServicesAt returns the Services that have a cluster IP.
func (c *Catalog) ServicesAt(addr netip.Addr) []*corev1.Service {
	return lookup[*corev1.Service](c.services, byAddress, addr.String())
}

// SlicesNaming returns the slices that may give an address a name.
func (c *Catalog) SlicesNaming(addr netip.Addr) []*discoveryv1.EndpointSlice {
	return lookup[*discoveryv1.EndpointSlice](c.slices, byAddress, addr.String())
}

func lookup[T any](indexer cache.Indexer, index, key string) []T {
	// The only error is an unknown index.
	objects, _ := indexer.ByIndex(index, key)
	typed := make([]T, len(objects))
	for i, object := range objects {
		typed[i] = object.(T)
	}
	return typed
}
