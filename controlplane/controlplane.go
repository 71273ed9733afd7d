// Package controlplane assembles the store, the API server and the controllers, and starts and stops
// them in order. It owns the cluster's keys and certificates.
package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/apiserver/bootstrap"
	"wherry.dev/wherry/controllers"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

// A NetworkFunc chooses the addressing of a new cluster, when existing is nil. For a cluster that
// exists it can only object.
type NetworkFunc func(existing *cluster.Network) (cluster.Network, error)

// Options configure a control plane.
type Options struct {
	Dir *datadir.Dir
	// Listener takes the API's connections. The control plane closes it.
	Listener net.Listener
	// Address is where pods and other hosts reach the listener.
	Address netip.Addr
	// Names are further host names and addresses by which clients reach it.
	Names   []string
	Network NetworkFunc
	// NodeName is that of the agent on this host, if there is one.
	NodeName string

	// ClientQPS and ClientBurst limit the controllers and the local agent. A negative rate is no limit.
	ClientQPS   float32
	ClientBurst int

	// LoadBalancer has the nodes serve Services of that type, and Ingress the built-in class.
	LoadBalancer, Ingress bool

	// RotateEncryptionKey encrypts all Secrets with a new key before the server starts.
	RotateEncryptionKey bool
	NoControllers       bool

	// These are as in apiserver.Options.
	AuthenticationConfig  string
	AuditPolicy, AuditLog string

	// storeQuota lets a test fill the store.
	storeQuota int64
}

// A ControlPlane is running.
type ControlPlane struct {
	opts         Options
	url          string
	identity     *identity
	ca           pki.Authority
	certificates *certificates

	// stops holds, in the order of starting, what Stop undoes.
	stops   []func()
	failed  chan error
	working chan struct{}
}

// Start returns once the API answers. ctx bounds only the start, and carries the logger.
func Start(ctx context.Context, opts Options) (*ControlPlane, error) {
	c := newControlPlane(opts)
	if err := c.start(ctx); err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

func newControlPlane(opts Options) *ControlPlane {
	return &ControlPlane{
		opts: opts, url: localURL(opts.Listener), certificates: &certificates{dir: opts.Dir.Path("certificates")},
		failed: make(chan error, 1), working: make(chan struct{}),
		stops: []func(){func() { _ = opts.Listener.Close() }}, // The server may have closed it.
	}
}

// Network is the cluster's addressing.
func (c *ControlPlane) Network() cluster.Network { return c.identity.Network }

// Working is closed once the controllers are at work.
func (c *ControlPlane) Working() <-chan struct{} { return c.working }

// Failed delivers the error of a part that ended by itself.
func (c *ControlPlane) Failed() <-chan error { return c.failed }

// Stop ends the parts in the reverse order of their start, and waits for each.
func (c *ControlPlane) Stop() {
	for _, stop := range slices.Backward(c.stops) {
		stop()
	}
	c.stops = nil
}

// spawn runs a part until Stop.
func (c *ControlPlane) spawn(ctx context.Context, name string, run func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); err != nil && ctx.Err() == nil {
			select {
			case c.failed <- fmt.Errorf("%s: %w", name, err):
			default:
			}
		}
	})
	c.stops = append(c.stops, func() {
		cancel()
		running.Wait()
	})
}

func (c *ControlPlane) start(ctx context.Context) (err error) {
	if c.identity, err = loadIdentity(c.opts.Dir, c.opts.Network); err != nil {
		return err
	}
	if c.ca, err = pki.LoadAuthority(c.identity.CA); err != nil {
		return err
	}
	store, err := c.startStore(ctx)
	if err != nil {
		return err
	}
	server, err := c.startServer(ctx, store)
	if err != nil {
		return err
	}
	c.spawn(ctx, "certificates", func(ctx context.Context) error {
		c.certificates.run(ctx)
		return nil
	})
	if c.opts.NoControllers {
		close(c.working)
		return nil
	}
	config, err := c.lastingConfig("controllers", cluster.ControllersUser)
	if err != nil {
		return err
	}
	c.spawn(ctx, "controllers", func(ctx context.Context) error {
		return controllers.Run(ctx, config, controllers.Options{
			Network: c.Network(), Authority: c.ca, IssueToken: server.Issuer().IssueLasting,
			LoadBalancer: c.opts.LoadBalancer, Ingress: c.opts.Ingress, ServerNode: c.opts.NodeName, OnReady: func() { close(c.working) },
		})
	})
	return nil
}

func (c *ControlPlane) startStore(ctx context.Context) (*etcd, error) {
	dir := c.opts.Dir
	if c.identity.HasStore && !storeExists(dir) {
		// With an empty store in its place, the agents would remove every pod.
		return nil, fmt.Errorf("the store in %s is missing: restore a copy of the data folder", dir.Path(etcdFolder))
	}
	store, err := startEtcd(ctx, dir, cmp.Or(c.opts.storeQuota, storeQuota))
	if err != nil {
		return nil, err
	}
	c.stops = append(c.stops, store.stop)
	c.spawn(ctx, "store", func(ctx context.Context) error {
		select {
		case <-ctx.Done():
			return nil
		case <-store.Server.StopNotify():
			return errors.New("it stopped by itself")
		}
	})
	// The server may have to write in order to start.
	store.reclaim(ctx)
	c.spawn(ctx, "store space", func(ctx context.Context) error {
		store.keepWritable(ctx)
		return nil
	})
	if c.identity.HasStore && !c.opts.RotateEncryptionKey {
		return store, nil
	}
	if c.opts.RotateEncryptionKey {
		// Once begun, a rotation has to end before any server starts.
		if store.spaceAlarm() != nil {
			return nil, errors.New("the store is too full to encrypt Secrets anew: start without rotating the key, and delete objects")
		}
		c.identity.EncryptionKeys = slices.Insert(c.identity.EncryptionKeys, 0, newEncryptionKey())
	}
	c.identity.HasStore = true
	return store, c.identity.save(dir)
}

func (c *ControlPlane) startServer(ctx context.Context, store *etcd) (*apiserver.Server, error) {
	opts, err := c.serverOptions(store)
	if err != nil {
		return nil, err
	}
	// The server keeps this context for fetching the keys of OIDC issuers.
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	c.stops = append(c.stops, end)
	server, err := apiserver.New(lifetime, opts)
	if err != nil {
		return nil, err
	}
	// An older key is left by a rotation: this one, or one that a crash cut short.
	if len(c.identity.EncryptionKeys) > 1 {
		if err := server.Reencrypt(ctx); err != nil {
			return nil, fmt.Errorf("encrypting Secrets with the new key: %w", err)
		}
		c.identity.EncryptionKeys = c.identity.EncryptionKeys[:1]
		if err := c.identity.save(c.opts.Dir); err != nil {
			return nil, err
		}
	}
	c.spawn(ctx, "API server", server.Run)
	select {
	case <-server.Ready():
		return server, nil
	case err := <-c.failed:
		return nil, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (c *ControlPlane) serverOptions(store *etcd) (apiserver.Options, error) {
	id := c.identity
	opts := apiserver.Options{
		Etcd: store.client, ID: id.ServerID, Network: id.Network,
		Listener: c.opts.Listener, Address: c.opts.Address, LocalURL: c.url,
		OwnNode: c.opts.NodeName, Authority: c.ca,
		CA: id.CA.Cert, FrontProxy: bootstrap.FrontProxy{CA: id.FrontProxyCA.Cert, User: frontProxyUser},
		TokenKey: id.TokenKey, EncryptionKeys: id.EncryptionKeys,
		AuthenticationConfig: c.opts.AuthenticationConfig, AuditPolicy: c.opts.AuditPolicy, AuditLog: c.opts.AuditLog,
	}
	frontProxyCA, err := pki.LoadAuthority(id.FrontProxyCA)
	if err != nil {
		return opts, err
	}
	names := append([]string{
		"localhost", "127.0.0.1", localAddress(c.opts.Listener).Addr().String(), c.opts.Address.String(), id.Network.APIAddr().String(),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + id.Network.Domain,
	}, c.opts.Names...)
	var errs [3]error
	opts.Serving, errs[0] = c.certificates.issue("server", c.ca, pki.Server("wherry", names...))
	opts.AgentClient, errs[1] = c.certificates.issue("agent-client", c.ca, pki.Client(cluster.APIServerUser))
	opts.FrontProxyClient, errs[2] = c.certificates.issue("front-proxy-client", frontProxyCA, pki.Client(frontProxyUser))
	return opts, errors.Join(errs[:]...)
}

// localAddress is where this host reaches a listener.
func localAddress(listener net.Listener) netip.AddrPort {
	bound := listener.Addr().(*net.TCPAddr).AddrPort()
	if addr := bound.Addr().Unmap(); !addr.IsUnspecified() {
		return netip.AddrPortFrom(addr, bound.Port())
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), bound.Port())
}

func localURL(listener net.Listener) string { return "https://" + localAddress(listener).String() }
