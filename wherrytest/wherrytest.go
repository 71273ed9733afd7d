// Package wherrytest starts Wherry's real control plane inside a test's process. It needs no download,
// no root and no Docker. The controllers run too, so owned objects are collected and namespaces are deleted.
//
//	config := wherrytest.Start(t, wherrytest.WithNodes(3), wherrytest.WithCRDs("config/crd/bases"))
//	client := kubernetes.NewForConfigOrDie(config)
package wherrytest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/simnode"
)

// Network is the addressing of every test cluster. Nothing is ever sent to these ranges.
var Network = cluster.Network{
	PodCIDR: netip.MustParsePrefix("10.64.0.0/12"), ServiceCIDR: netip.MustParsePrefix("10.96.0.0/16"), Domain: cluster.DefaultDomain,
}

type settings struct {
	controlplane.Options
	nodes int
	dir   string
	log   logr.Logger

	crds, webhooks []string
	webhookServer  *WebhookServer
}

// An Option changes the cluster that is started.
type Option func(*settings)

// WithNodes adds simulated nodes named node-1, node-2 and so on. They run nothing, but report their pods
// as running and ready, except those with "unready" in an image's name, and complete their deletion.
func WithNodes(count int) Option { return func(s *settings) { s.nodes = count } }

// WithoutControllers starts only the API server.
func WithoutControllers() Option { return func(s *settings) { s.NoControllers = true } }

// WithDataDir keeps the cluster in a folder of the caller's, so that it can be stopped and started again.
func WithDataDir(path string) Option { return func(s *settings) { s.dir = path } }

// WithLogger receives the control plane's log, which is otherwise dropped. Some Kubernetes libraries log through klog
// instead, which is the caller's to set.
func WithLogger(log logr.Logger) Option { return func(s *settings) { s.log = log } }

// WithControlPlane changes any other option of the control plane.
func WithControlPlane(change func(*controlplane.Options)) Option {
	return func(s *settings) { change(&s.Options) }
}

// Start runs a cluster until the test ends, and returns its administrator's configuration.
func Start(t testing.TB, options ...Option) *rest.Config {
	t.Helper()
	c, err := New(t.Context(), options...)
	if err != nil {
		t.Fatalf("starting a cluster: %v", err)
	}
	t.Cleanup(func() {
		if err := c.Stop(); err != nil {
			t.Errorf("stopping the cluster: %v", err)
		}
	})
	return c.Config
}

// A Cluster is for callers that outlive one test, such as TestMain.
type Cluster struct {
	// Config is the administrator's, with no rate limit.
	Config *rest.Config

	plane     *controlplane.ControlPlane
	dir       *datadir.Dir
	temporary string
	stopNodes func()
	nodes     sync.WaitGroup
}

// New starts a cluster, which the caller must stop. ctx bounds only the start.
func New(ctx context.Context, options ...Option) (*Cluster, error) {
	s := settings{Options: controlplane.Options{
		Address: netip.MustParseAddr("127.0.0.1"), ClientQPS: -1,
		Network: func(*cluster.Network) (cluster.Network, error) { return Network, nil },
	}}
	for _, option := range options {
		option(&s)
	}
	// controller-runtime takes a zero logger for none, and then turns to its global one.
	if s.log.IsZero() {
		s.log = logr.New(ctrllog.NullLogSink{})
	}
	c := &Cluster{stopNodes: func() {}}
	if err := c.start(klog.NewContext(ctx, s.log), s); err != nil {
		return nil, errors.Join(err, c.Stop())
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context, s settings) (err error) {
	if c.temporary, err = os.MkdirTemp("", "wherrytest-"); err != nil {
		return err
	}
	if c.dir, err = datadir.Open(cmp.Or(s.dir, filepath.Join(c.temporary, "data"))); err != nil {
		return err
	}
	s.Dir = c.dir
	if s.Listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return err
	}
	if c.plane, err = controlplane.Start(ctx, s.Options); err != nil {
		return err
	}
	select {
	case <-c.plane.Working():
	case err := <-c.plane.Failed():
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.Config, err = c.plane.AdminConfig(); err != nil {
		return err
	}
	c.Config.QPS = -1
	if s.webhookServer != nil {
		if err := s.webhookServer.prepare(c.temporary); err != nil {
			return fmt.Errorf("preparing for webhooks: %w", err)
		}
	}
	if err := c.installCRDs(ctx, s); err != nil {
		return err
	}

	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	c.stopNodes = stop
	for i := range s.nodes {
		name := fmt.Sprintf("node-%d", i+1)
		config, err := c.ConfigFor(cluster.NodeUserPrefix+name, user.NodesGroup)
		if err != nil {
			return err
		}
		n, err := simnode.Register(ctx, config, name, i, Network.PodCIDR)
		if err != nil {
			return fmt.Errorf("adding a simulated node: %w", err)
		}
		c.nodes.Go(func() { n.Run(running) })
	}
	// These come last, since nothing serves them yet.
	return c.installWebhooks(ctx, s)
}

// ConfigFor returns the configuration of a client that has a certificate for the given user and groups.
func (c *Cluster) ConfigFor(user string, groups ...string) (*rest.Config, error) {
	config, err := c.plane.ConfigFor(user, groups...)
	config.QPS = -1
	return config, err
}

// Stop ends the cluster. It reports a part that had failed while the cluster ran.
func (c *Cluster) Stop() (err error) {
	c.stopNodes()
	c.nodes.Wait()
	if c.plane != nil {
		c.plane.Stop()
		select {
		case err = <-c.plane.Failed():
		default:
		}
	}
	if c.dir != nil {
		err = errors.Join(err, c.dir.Close())
	}
	return errors.Join(err, os.RemoveAll(c.temporary))
}
