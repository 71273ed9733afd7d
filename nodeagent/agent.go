// Package nodeagent runs a node: it keeps the host's containers, volumes and network as the API says they should be.
package nodeagent

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/netip"

	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/cluster"
)

// Options configures an agent.
type Options struct {
	NodeName       string
	NodeIP         netip.Addr
	DataDir        string
	Network        cluster.Network
	Version        string
	Labels         map[string]string
	Listener       net.Listener
	GetCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	ClientCAs      *x509.CertPool
	OnReady        func()
}

// Check says why this host cannot be a node.
func Check(context.Context) error { return errors.ErrUnsupported }

// Run runs the agent.
func Run(context.Context, *rest.Config, Options) error { return errors.ErrUnsupported }
