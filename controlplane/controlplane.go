// Package controlplane assembles the store, the API server and the controllers, and starts and stops
// them in order. It owns the cluster's keys and certificates, its set of servers, and its backups.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

// A NetworkFunc chooses the addressing of a new cluster, when existing is nil. For a cluster that
// exists it can only object.
type NetworkFunc func(existing *cluster.Network) (cluster.Network, error)

// A JoinFunc asks a cluster to admit a server.
type JoinFunc func(context.Context, join.Server) (*join.ServerGrant, error)

// Options configure a control plane.
type Options struct {
	Dir *datadir.Dir
	// Listener takes the API's connections. The control plane closes it.
	Listener net.Listener
	// Address is where pods and other hosts reach the listener.
	Address netip.Addr
	// Names are further host names and addresses by which clients reach it.
	Names []string
	// Reserved is the host and port of an address that leads to the API whichever servers there are, if it has one.
	Reserved string
	Network  NetworkFunc
	// NodeName names the server, and Agent says that it is a node too.
	NodeName string
	Agent    bool

	// Join, if set, gets a server that has no cluster yet into another's.
	Join JoinFunc
	// PeerPort is where other servers reach the embedded store.
	PeerPort uint16
	// Etcd, if it has servers, takes the place of that.
	Etcd etcd.External

	// Upkeep turns on snapshots, and the socket through which backups are made and servers removed.
	Upkeep bool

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

	client *clientv3.Client
	// member is nil with an external store.
	member *etcd.Member
	roster *roster.Roster
	server *apiserver.Server
	// started is closed once roster and server may be used by any goroutine.
	started chan struct{}

	saving, admitting sync.Mutex

	// stops holds, in the order of starting, what Stop undoes.
	stops       []func()
	failed      chan error
	working     chan struct{}
	markWorking func()
}

// Start returns once the API answers. ctx bounds only the start, and carries the logger.
func Start(ctx context.Context, opts Options) (*ControlPlane, error) {
	c := newControlPlane(opts)
	if err := c.start(ctx); err != nil {
		if c.Stop(); errors.Is(err, syscall.ENOSPC) {
			return nil, fmt.Errorf("the disk of %s is full: make room, and start Wherry again", opts.Dir.Path())
		}
		return nil, explain(err)
	}
	return c, nil
}

// explain gives the remedy for an error that two parts can be the first to meet.
func explain(err error) error {
	if errors.Is(err, etcd.ErrRemoved) || errors.Is(err, roster.ErrRemoved) {
		return errors.New("this server was removed from its cluster: to use the host again, run wherry reset, and join")
	}
	return err
}

func newControlPlane(opts Options) *ControlPlane {
	working := make(chan struct{})
	return &ControlPlane{
		opts: opts, url: localURL(opts.Listener), certificates: newCertificates(opts.Dir.Path(certificatesFolder)),
		failed: make(chan error, 1), started: make(chan struct{}), working: working, markWorking: sync.OnceFunc(func() { close(working) }),
		stops: []func(){func() { _ = opts.Listener.Close() }}, // The server may have closed it.
	}
}

// Network is the cluster's addressing.
func (c *ControlPlane) Network() cluster.Network { return c.identity.Network }

// Working is closed once the controllers are at work, here or on another server.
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
			case c.failed <- explain(fmt.Errorf("%s: %w", name, err)):
			default:
			}
		}
	})
	c.stops = append(c.stops, func() {
		cancel()
		running.Wait()
	})
}

func (c *ControlPlane) start(ctx context.Context) error {
	members, err := c.establish(ctx)
	if err != nil {
		return err
	}
	if c.ca, err = pki.LoadAuthority(c.identity.CA); err != nil {
		return err
	}
	isNew := !c.identity.HasStore
	if err := c.openStore(ctx, members); err != nil {
		return err
	}
	// A backup can be made from here on, also by a server that waits in vain for the others.
	if err := c.startUpkeep(ctx, isNew); err != nil {
		return err
	}
	if err := c.awaitStore(ctx); err != nil {
		return err
	}
	if err := c.enter(ctx); err != nil {
		return err
	}
	if c.opts.RotateEncryptionKey {
		if err := c.beginRotation(); err != nil {
			return err
		}
	}
	if err := c.startServer(ctx); err != nil {
		return err
	}
	close(c.started)
	config, err := c.lastingConfig("controllers", cluster.ControllersUser)
	if err != nil {
		return err
	}
	c.spawn(ctx, "certificates", func(ctx context.Context) error { c.certificates.run(ctx); return nil })
	c.spawn(ctx, "roster", c.roster.Run)
	c.spawn(ctx, "leadership", func(ctx context.Context) error { c.takeTurns(ctx, config); return nil })
	return nil
}

func (c *ControlPlane) api() netip.AddrPort {
	return netip.AddrPortFrom(c.opts.Address, localAddress(c.opts.Listener).Port())
}

func (c *ControlPlane) enter(ctx context.Context) error {
	self := roster.Record{ID: c.identity.ServerID, Name: c.opts.NodeName, API: c.api(), Peer: c.peer()}
	c.roster = roster.New(c.client, self, c.member == nil || !c.member.Alone())
	// Only a server that runs lets users delete what fills the store. The roster goes on trying.
	if err := c.roster.Enter(ctx); err != nil && !errors.Is(err, rpctypes.ErrNoSpace) {
		return err
	}
	return nil
}
