// Package apiserver serves the Kubernetes API from etcd. It chains three servers of the apiserver
// libraries in one process: the aggregator, the built-in kinds, and custom resources.
package apiserver

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/informers"
	"k8s.io/utils/clock"

	"wherry.dev/wherry/apiserver/authn"
	"wherry.dev/wherry/apiserver/bootstrap"
	"wherry.dev/wherry/apiserver/enroll"
	"wherry.dev/wherry/apiserver/kinds/coordination"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
)

// CertFiles are the paths of a certificate and its key. They are read again when they change.
type CertFiles struct{ Cert, Key string }

// Options configure a server.
type Options struct {
	Etcd *clientv3.Client
	// StoreDir is the folder of an embedded store, whose disk the server keeps from filling.
	StoreDir string
	// ID tells this server from the others of its cluster, and lasts across restarts.
	ID      string
	Network cluster.Network
	// Addresses are the further hosts and ports at which nodes may find the API.
	Addresses []string
	Servers   enroll.Servers

	Listener net.Listener
	// Address is where pods and other hosts reach the listener.
	Address netip.Addr
	// LocalURL is where this process does.
	LocalURL string

	// CA signs the certificates of clients, agents and the server itself.
	CA          []byte
	Authority   pki.Authority
	Serving     CertFiles
	AgentClient CertFiles
	// FrontProxy signs FrontProxyClient, with which the server calls aggregated servers.
	FrontProxy       bootstrap.FrontProxy
	FrontProxyClient CertFiles

	// TokenKey is the PEM key that signs service account tokens.
	TokenKey       []byte
	EncryptionKeys []store.EncryptionKey

	// AuthenticationConfig is the path of an AuthenticationConfiguration, if OIDC is wanted.
	AuthenticationConfig string
	// AuditPolicy and AuditLog are paths that together turn on the audit log.
	AuditPolicy, AuditLog string
}

// A Server is ready to run.
type Server struct {
	opts       Options
	clock      clock.WithDelayedExecution
	registry   *registry.Registry
	informers  informers.SharedInformerFactory
	issuer     *authn.Issuer
	heartbeats *coordination.Heartbeats
	desk       *enroll.Desk
	keeper     *bootstrap.Keeper
	front      *genericapiserver.GenericAPIServer
	// assembled is closed once front has all its routes.
	assembled, ready chan struct{}
}

// New assembles a server and puts the cluster's system objects into the store.
func New(ctx context.Context, opts Options) (*Server, error) {
	backend, err := store.NewBackend(opts.Etcd, opts.StoreDir, opts.EncryptionKeys)
	if err != nil {
		return nil, err
	}
	s := &Server{opts: opts, clock: clock.RealClock{}, registry: registry.New(backend), assembled: make(chan struct{}), ready: make(chan struct{})}
	config, err := s.configure(ctx)
	if err != nil {
		return nil, err
	}
	s.keeper = &bootstrap.Keeper{
		Registry: s.registry, Network: opts.Network, ClientCA: opts.CA, FrontProxy: opts.FrontProxy,
		Port: opts.Listener.Addr().(*net.TCPAddr).AddrPort().Port(),
	}
	if err := s.keeper.Watch(s.informers); err != nil {
		return nil, err
	}
	if s.front, err = s.chain(config); err != nil {
		return nil, err
	}
	if err := s.keeper.Start(ctx); err != nil {
		return nil, fmt.Errorf("creating the system objects: %w", err)
	}
	return s, s.heartbeats.Resume(ctx)
}

// Issuer signs the tokens of service accounts.
func (s *Server) Issuer() *authn.Issuer { return s.issuer }

// Reencrypt writes every Secret with the first encryption key.
func (s *Server) Reencrypt(ctx context.Context) error { return s.registry.Backend.Reencrypt(ctx) }

// Ready is closed once the server answers as it should: with every role known and every kind discoverable.
func (s *Server) Ready() <-chan struct{} { return s.ready }

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	var parts sync.WaitGroup
	defer parts.Wait()
	defer stop()
	parts.Go(func() { s.registry.Backend.Run(serving) })
	parts.Go(func() { s.heartbeats.Run(serving) })
	parts.Go(func() { s.keeper.Run(serving) })

	prepared := s.front.PrepareRun()
	close(s.assembled)
	parts.Go(func() {
		// The library ends the process if a start-up hook is cancelled, so a stop waits until they are done.
		if wait.PollUntilContextCancel(serving, 5*time.Millisecond, false, s.isReady) == nil {
			close(s.ready)
		}
		select {
		case <-ctx.Done():
			stop()
		case <-serving.Done():
		}
	})
	return prepared.RunWithContext(serving)
}

func (s *Server) isReady(ctx context.Context) (bool, error) {
	answer := httptest.NewRecorder()
	s.front.UnprotectedHandler().ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "/readyz", nil))
	return answer.Code == http.StatusOK, nil
}
