package core

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	utilproxy "k8s.io/apimachinery/pkg/util/proxy"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/util/proxy"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/nodeclient"
	"wherry.dev/wherry/apiserver/registry"
)

// proxies serves the proxy subresources. They dial only the addresses of pods and agents: whoever may
// write an EndpointSlice must not thereby reach all that the server's host can.
type proxies struct {
	registry *registry.Registry
	agents   *nodeclient.Client
	slices   proxy.EndpointSliceGetter
	toPods   http.RoundTripper
}

func addProxies(v *registry.Version, opts Options) {
	// A pod's certificate is signed by nobody that the server knows.
	toPods := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	p := proxies{registry: v.Registry, agents: opts.Agents, slices: opts.Slices, toPods: toPods}
	methods := []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodHead, http.MethodOptions}
	registry.AddConnection(v, registry.Connection[*corev1.PodProxyOptions]{Path: "pods/proxy", Methods: methods, Subpaths: true, Connect: p.pod})
	registry.AddConnection(v, registry.Connection[*corev1.ServiceProxyOptions]{Path: "services/proxy", Methods: methods, Subpaths: true, Connect: p.service})
	registry.AddConnection(v, registry.Connection[*corev1.NodeProxyOptions]{Path: "nodes/proxy", Methods: methods, Subpaths: true, Connect: p.node})
}

func splitTarget(id string) (scheme, name, port string, err error) {
	scheme, name, port, ok := utilnet.SplitSchemeNamePort(id)
	if !ok {
		return "", "", "", apierrors.NewBadRequest(fmt.Sprintf("%q is not of the form [SCHEME:]NAME[:PORT]", id))
	}
	return cmp.Or(scheme, "http"), name, port, nil
}

func forward(target nodeclient.Target, responder rest.Responder) http.Handler {
	return utilproxy.NewUpgradeAwareHandler(target.URL, target.Transport, true, false, utilproxy.NewErrorResponder(responder))
}

func (p proxies) node(ctx context.Context, id string, o *corev1.NodeProxyOptions, responder rest.Responder) (http.Handler, error) {
	_, name, port, err := splitTarget(id)
	if err != nil {
		return nil, err
	}
	target, err := p.agents.Target(ctx, name, utilnet.JoinPreservingTrailingSlash("", o.Path))
	if err != nil {
		return nil, err
	}
	if port != "" && port != target.URL.Port() {
		return nil, apierrors.NewBadRequest("the node proxy reaches only the agent's port, " + target.URL.Port())
	}
	return forward(target, responder), nil
}

func (p proxies) pod(ctx context.Context, id string, o *corev1.PodProxyOptions, responder rest.Responder) (http.Handler, error) {
	scheme, name, port, err := splitTarget(id)
	if err != nil {
		return nil, err
	}
	pod, err := registry.Get[*corev1.Pod](ctx, p.registry, request.NamespaceValue(ctx), name)
	if err != nil {
		return nil, err
	}
	for _, c := range pod.Spec.Containers {
		if port == "" && len(c.Ports) > 0 {
			port = strconv.Itoa(int(c.Ports[0].ContainerPort))
		}
	}
	return p.toPod(pod, scheme, port, o.Path, responder)
}

func (p proxies) toPod(pod *corev1.Pod, scheme, port, path string, responder rest.Responder) (http.Handler, error) {
	if addr, _ := netip.ParseAddr(pod.Status.PodIP); !addr.IsGlobalUnicast() {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("pod %s has no address that can be proxied to", pod.Name))
	}
	location := &url.URL{Scheme: scheme, Host: pod.Status.PodIP, Path: utilnet.JoinPreservingTrailingSlash("", path)}
	if port != "" {
		location.Host = net.JoinHostPort(location.Host, port)
	}
	return forward(nodeclient.Target{URL: location, Transport: p.toPods}, responder), nil
}

func (p proxies) service(ctx context.Context, id string, o *corev1.ServiceProxyOptions, responder rest.Responder) (http.Handler, error) {
	scheme, name, portName, err := splitTarget(id)
	if err != nil {
		return nil, err
	}
	namespace := request.NamespaceValue(ctx)
	service, err := registry.Get[*corev1.Service](ctx, p.registry, namespace, name)
	if err != nil {
		return nil, err
	}
	for _, port := range service.Spec.Ports {
		if strconv.Itoa(int(port.Port)) == portName {
			portName = port.Name
		}
	}
	cached, err := p.slices.GetEndpointSlices(namespace, name)
	if err != nil {
		return nil, err
	}
	pod, port := p.pick(ctx, service, portName, cached)
	if pod == nil {
		// The client may have heard of an endpoint before this server's informer has.
		stored, err := registry.List[*discoveryv1.EndpointSlice](ctx, p.registry, namespace)
		if err != nil {
			return nil, err
		}
		pod, port = p.pick(ctx, service, portName, stored)
	}
	if pod == nil {
		return nil, apierrors.NewServiceUnavailable(fmt.Sprintf("no endpoints available for service %q", id))
	}
	return p.toPod(pod, scheme, strconv.Itoa(int(port)), o.Path, responder)
}

// pick returns any pod that serves a port of a Service, and its own number for that port.
func (p proxies) pick(ctx context.Context, service *corev1.Service, portName string, candidates []*discoveryv1.EndpointSlice) (*corev1.Pod, int32) {
	for _, slice := range candidates {
		at := slices.IndexFunc(slice.Ports, func(port discoveryv1.EndpointPort) bool { return *port.Name == portName && port.Port != nil })
		if slice.Labels[discoveryv1.LabelServiceName] != service.Name || at < 0 {
			continue
		}
		for _, i := range rand.Perm(len(slice.Endpoints)) {
			if pod := p.podBehind(ctx, service.Namespace, slice.Endpoints[i]); pod != nil {
				return pod, *slice.Ports[at].Port
			}
		}
	}
	return nil, 0
}

// podBehind returns the pod that a ready endpoint stands for, if it really has that address.
func (p proxies) podBehind(ctx context.Context, namespace string, endpoint discoveryv1.Endpoint) *corev1.Pod {
	if !ptr.Deref(endpoint.Conditions.Ready, true) || endpoint.TargetRef == nil || endpoint.TargetRef.Kind != "Pod" {
		return nil
	}
	pod, err := registry.Get[*corev1.Pod](ctx, p.registry, namespace, endpoint.TargetRef.Name)
	if err != nil || pod.Status.PodIP != endpoint.Addresses[0] {
		return nil
	}
	return pod
}
