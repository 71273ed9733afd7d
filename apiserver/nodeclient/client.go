// Package nodeclient is how the server calls the agent of a node.
package nodeclient

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/transport"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

// A Client finds agents and presents the server's certificate to them.
type Client struct {
	Registry *registry.Registry
	// CA signs the certificates of agents.
	CA                []byte
	CertFile, KeyFile string
}

// A Target is a URL with the transport that may be used for it.
type Target struct {
	URL       *url.URL
	Transport http.RoundTripper
}

// Target returns a path on the agent of a node. A node reports its own address, so the transport
// accepts only that node's certificate: one node cannot draw the requests for itself to another.
func (c *Client) Target(ctx context.Context, nodeName, path string) (Target, error) {
	node, err := registry.Get[*corev1.Node](ctx, c.Registry, "", nodeName)
	if err != nil {
		return Target{}, err
	}
	tlsConfig, err := transport.TLSConfigFor(&transport.Config{TLS: transport.TLSConfig{
		CAData: c.CA, CertFile: c.CertFile, KeyFile: c.KeyFile, ServerName: cluster.AgentServerName(nodeName),
	}})
	if err != nil {
		return Target{}, fmt.Errorf("loading the certificate for agents: %w", err)
	}
	port := int(node.Status.DaemonEndpoints.KubeletEndpoint.Port)
	for _, address := range node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP && port != 0 {
			return Target{
				URL: &url.URL{Scheme: "https", Host: net.JoinHostPort(address.Address, strconv.Itoa(port)), Path: path},
				Transport: &http.Transport{
					DialContext: (&net.Dialer{Timeout: 10 * time.Second}).DialContext, TLSClientConfig: tlsConfig,
					TLSHandshakeTimeout: 10 * time.Second, DisableKeepAlives: true,
				},
			}, nil
		}
	}
	return Target{}, apierrors.NewServiceUnavailable(fmt.Sprintf("node %s reports no agent to connect to", nodeName))
}
