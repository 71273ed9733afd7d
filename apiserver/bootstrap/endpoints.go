package bootstrap

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"wherry.dev/wherry/internal/cluster"
)

const portName = "https"

// Publish makes the servers the endpoints of the API's Service.
func (k *Keeper) Publish(ctx context.Context, servers []cluster.Server) error {
	k.servers.Store(&servers)
	return k.run(ctx, k.endpointTasks())
}

// Resign leaves the endpoints to another server.
func (k *Keeper) Resign() { k.servers.Store(nil) }

// endpointTasks list a server that is down as not ready, so that nodes know of it all the same.
func (k *Keeper) endpointTasks() []task {
	var endpoints []discoveryv1.Endpoint
	subset := corev1.EndpointSubset{Ports: []corev1.EndpointPort{{Name: portName, Port: int32(k.Port)}}}
	if servers := k.servers.Load(); servers != nil {
		for _, server := range *servers {
			address := server.API.Addr().String()
			switch {
			case server.API.Addr().IsLoopback():
				continue // No pod could reach it.
			case server.Up:
				subset.Addresses = append(subset.Addresses, corev1.EndpointAddress{IP: address})
			default:
				subset.NotReadyAddresses = append(subset.NotReadyAddresses, corev1.EndpointAddress{IP: address})
			}
			endpoints = append(endpoints, discoveryv1.Endpoint{Addresses: []string{address}, Conditions: discoveryv1.EndpointConditions{Ready: &server.Up}})
		}
	}
	if len(endpoints) == 0 {
		return nil
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  meta(apiService, map[string]string{discoveryv1.LabelServiceName: apiService.Name}),
		AddressType: discoveryv1.AddressTypeIPv4, Endpoints: endpoints,
		Ports: []discoveryv1.EndpointPort{{Name: new(portName), Port: new(int32(k.Port))}},
	}
	legacy := &corev1.Endpoints{
		ObjectMeta: meta(apiService, map[string]string{discoveryv1.LabelSkipMirror: "true"}), Subsets: []corev1.EndpointSubset{subset},
	}
	return []task{
		ensure(slice, func(stored *discoveryv1.EndpointSlice) { stored.Endpoints, stored.Ports = slice.Endpoints, slice.Ports }),
		ensure(legacy, func(stored *corev1.Endpoints) { stored.Subsets = legacy.Subsets }),
	}
}
