package member

import (
	"context"
	"net"
	"net/http"
	"slices"
	"strconv"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
)

// learnServers follows the endpoints of the API's Service, and saves them for a start at which some are down.
func (m *Member) learnServers(ctx context.Context) error {
	client, err := discoveryclient.NewForConfig(m.Credentials().Config)
	if err != nil {
		return err
	}
	learn := func(obj any) {
		servers := addressesIn(obj.(*discoveryv1.EndpointSlice))
		// Only this goroutine writes the list.
		if len(servers) == 0 || slices.Equal(servers, m.Servers) {
			return
		}
		if err := m.change(func() { m.Servers = servers }); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot save the addresses of the servers")
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.RESTClient(), "endpointslices", metav1.NamespaceDefault,
			fields.OneTermEqualSelector(metav1.ObjectNameField, cluster.APIService)),
		ObjectType: &discoveryv1.EndpointSlice{},
		Handler:    cache.ResourceEventHandlerFuncs{AddFunc: learn, UpdateFunc: func(_, now any) { learn(now) }},
	})
	informer.RunWithContext(ctx)
	return nil
}

func addressesIn(slice *discoveryv1.EndpointSlice) (addresses []string) {
	if len(slice.Ports) == 0 || slice.Ports[0].Port == nil {
		return nil
	}
	for _, endpoint := range slice.Endpoints {
		addresses = append(addresses, net.JoinHostPort(endpoint.Addresses[0], strconv.Itoa(int(*slice.Ports[0].Port))))
	}
	return addresses
}

func (m *Member) candidates() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat([]string{m.server.Host}, m.Addresses, m.Servers))))
}

// isReady asks over a new connection, and without credentials, which may have expired.
func (m *Member) isReady(ctx context.Context, address string) bool {
	config := apiConfig(address, m.CA)
	tlsConfig, err := rest.TLSConfigFor(config)
	if err != nil {
		return false
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, config.Host+"/readyz", nil)
	if err != nil {
		return false
	}
	response, err := (&http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
