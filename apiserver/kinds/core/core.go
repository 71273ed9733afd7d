// Package core declares the kinds of the legacy API group.
package core

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/util/proxy"

	"wherry.dev/wherry/apiserver/nodeclient"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

// Options are what the kinds of this group need from the rest of the server.
type Options struct {
	Network cluster.Network
	Agents  *nodeclient.Client
	Slices  proxy.EndpointSliceGetter
}

// Install declares the group, and returns it for the subresources that other packages serve.
func Install(r *registry.Registry, opts Options) *registry.Version {
	v := r.AddVersion(corev1.SchemeGroupVersion, corev1.AddToScheme)

	pods := registry.Add(v, podKind)
	addBinding(v, pods)
	addEviction(v, pods)
	addStreams(v, opts.Agents)
	addProxies(v, opts)

	registry.Add(v, serviceKind(newAllocator(r, opts.Network)))
	registry.Add(v, namespaceKind)
	registry.Add(v, nodeKind)
	registry.Add(v, endpointsKind)
	registry.Add(v, configMapKind)
	registry.Add(v, secretKind)
	registry.Add(v, serviceAccountKind)
	registry.Add(v, podTemplateKind)
	registry.Add(v, replicationControllerKind)
	registry.Add(v, volumeKind)
	registry.Add(v, claimKind)
	registry.Add(v, limitRangeKind)
	registry.Add(v, quotaKind)
	addEventsGroup(r, registry.Add(v, eventKind))
	return v
}
