// Package nodeagent runs a node: it keeps the host's containers, volumes and network as the API says they should be.
// This package only puts the parts together. Start reading at package pods.
package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/events"
	"wherry.dev/wherry/nodeagent/docker"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/eviction"
	"wherry.dev/wherry/nodeagent/images"
	"wherry.dev/wherry/nodeagent/localvolume"
	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/node"
	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/refs"
	"wherry.dev/wherry/nodeagent/server"
	"wherry.dev/wherry/nodeagent/stats"
)

const (
	logDir = "/var/log"
	// stopTimeout bounds the wait for the parts to stop. One that is stuck in the kernel, as on a dead NFS server,
	// is left behind, which is no worse than the agent being killed.
	stopTimeout = 900 * time.Millisecond
)

// Check says why this host cannot be a node, and what to do about it.
func Check(ctx context.Context) error {
	if os.Geteuid() != 0 {
		return errors.New("running pods needs root: use sudo, or add --no-agent for a control plane alone")
	}
	e, err := docker.Connect(ctx, docker.Options{})
	if err != nil {
		return err
	}
	return e.Close()
}

// Run runs the agent until the context ends, which stops no pod. The config holds the node's identity.
func Run(ctx context.Context, config *rest.Config, opts Options) error {
	defer opts.Listener.Close()
	group, ctx := errgroup.WithContext(ctx)
	a := &agent{Options: opts, group: group}
	group.Go(func() error {
		if err := a.start(ctx, config); err != nil && ctx.Err() == nil {
			return err
		}
		return nil
	})
	stopped := make(chan error, 1)
	go func() {
		err := group.Wait()
		if a.engine != nil {
			a.engine.Close()
		}
		stopped <- err
	}()
	<-ctx.Done()
	select {
	case err := <-stopped:
		return err
	case <-time.After(stopTimeout):
		if err := context.Cause(ctx); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	}
}

type agent struct {
	Options
	group *errgroup.Group

	api     *api
	engine  *docker.Engine
	info    atomic.Pointer[engine.Info]
	events  record.EventRecorder
	network *network.Network
	node    *node.Keeper
	images  *images.Store
	pods    *pods.Manager
}

// spawn runs a part that cannot fail.
func (a *agent) spawn(ctx context.Context, run func(context.Context)) {
	a.group.Go(func() error {
		run(ctx)
		return nil
	})
}

func (a *agent) start(ctx context.Context, config *rest.Config) (err error) {
	if err := a.Validate(); err != nil {
		return err
	}
	if a.DataDir, err = prepareDataDir(a.DataDir); err != nil {
		return fmt.Errorf("preparing the agent's folder: %w", err)
	}
	if a.api, err = newAPI(config, a.NodeName); err != nil {
		return err
	}
	if err := a.connectEngine(ctx, config); err != nil {
		return err
	}
	queue := events.NewQueue(ctx, a.api.CoreV1())
	a.spawn(ctx, queue.Run)
	a.events = queue.Recorder(corev1.EventSource{Component: "kubelet", Host: a.NodeName})

	a.network, err = network.New(network.Options{
		NodeName: a.NodeName, NodeIP: a.NodeIP, Cluster: a.Network, Events: a.events, ProxyAddress: a.ProxyAddress,
		Balanced: a.reportBalanced,
		Nodes:    a.api.all.Core().V1().Nodes(), Services: a.api.all.Core().V1().Services(), EndpointSlices: a.api.all.Discovery().V1().EndpointSlices(),
		Policies: a.api.all.Networking().V1().NetworkPolicies(), OwnPods: a.api.ownPods.Core().V1().Pods(),
	})
	if err != nil {
		return fmt.Errorf("reading the pod network: %w", err)
	}
	if err := a.newNode(); err != nil {
		return err
	}
	if a.images, err = images.Open(a.engine, filepath.Join(a.DataDir, imagesFile), a.DockerConfig); err != nil {
		return fmt.Errorf("reading the list of pulled images: %w", err)
	}
	objects := &refs.Cache{Client: a.api.CoreV1()}
	a.newPods(ctx, objects)
	ingresses, err := a.newIngress(objects)
	if err != nil {
		return err
	}

	a.spawn(ctx, a.api.runInformers)
	a.group.Go(func() error { return a.network.Run(ctx) })
	a.group.Go(func() error { return a.serve(ctx) })
	a.spawn(ctx, ingresses.Run)
	a.spawn(ctx, a.reportNetwork)
	a.spawn(ctx, a.node.Run)
	a.spawn(ctx, a.announceReady)
	select {
	case <-ctx.Done():
		return nil
	case <-a.node.Registered():
	}
	a.spawn(ctx, (&node.Heartbeat{Client: a.api.leases, Node: a.node.Current}).Run)
	a.spawn(ctx, a.newEviction().Run)
	a.spawn(ctx, func(ctx context.Context) { images.Follow(ctx, a.engine, a.node.SetImages) })
	a.spawn(ctx, (&localvolume.Keeper{Dir: filepath.Join(a.DataDir, datadir.VolumesName), NodeName: a.NodeName, Client: a.api.CoreV1()}).Run)
	defer objects.Wait()
	return a.pods.Run(ctx)
}

func (a *agent) connectEngine(ctx context.Context, config *rest.Config) error {
	owner, err := identity(a.DataDir, config, a.NodeName)
	if err != nil {
		return fmt.Errorf("reading the node's identity: %w", err)
	}
	if a.engine, err = docker.Connect(ctx, docker.Options{Owner: owner, LogFileBytes: a.LogFileBytes, LogFiles: a.LogFiles}); err != nil {
		return err
	}
	// This only spares the first pod a wait. That pod would also report a failure.
	a.spawn(ctx, func(ctx context.Context) { _, _ = a.engine.SandboxImage(ctx) })
	return a.describeEngine(ctx)
}

func (a *agent) describeEngine(ctx context.Context) error {
	info, err := a.engine.Info(ctx)
	if err == nil {
		a.info.Store(&info)
	}
	return err
}

func (a *agent) newNode() error {
	disk, err := stats.DiskOf(a.DataDir)
	if err != nil {
		return err
	}
	host := node.Host{
		Name: a.NodeName, IP: a.NodeIP, Version: a.Version, Labels: a.Labels,
		Annotations: map[string]string{cluster.VolumesDirAnnotation: filepath.Join(a.DataDir, datadir.VolumesName)},
		Engine:      func() engine.Info { return *a.info.Load() },
	}
	if addr, ok := a.Listener.Addr().(*net.TCPAddr); ok {
		host.Port = int32(addr.Port)
	}
	host.Capacity, host.Reserved = a.resources(disk)
	a.node, err = node.New(node.Config{
		Host: host, Client: a.api.CoreV1().Nodes(), Informer: a.api.all.Core().V1().Nodes(),
		PodCIDR: a.network.SetPodCIDR,
	})
	return err
}

// announceReady waits for the network as well, since a Node shows as Ready while that is still coming up.
func (a *agent) announceReady(ctx context.Context) {
	for changed, err := a.network.Status(); err != nil; changed, err = a.network.Status() {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
	}
	select {
	case <-ctx.Done():
	case <-a.node.Ready():
		if a.OnReady != nil {
			a.OnReady()
		}
	}
}

func (a *agent) newPods(ctx context.Context, objects *refs.Cache) {
	info, down := a.info.Load(), false
	a.pods = pods.New(pods.Config{
		Dir: filepath.Join(a.DataDir, podsDir), LogDir: logDir, SeccompDir: filepath.Join(a.DataDir, seccompDir),
		NodeIP: a.NodeIP, Cluster: a.Network, Node: a.node,
		Features: podspec.Features{AppArmor: info.AppArmor, SELinux: info.SELinux, RecursiveReadOnly: info.RecursiveReadOnly, UnsafeSysctls: a.AllowedUnsafeSysctls},

		Client: a.api.CoreV1(), Objects: objects, Events: a.events, RuntimeHandler: a.api.runtimeHandler,
		PodInformer: a.api.ownPods.Core().V1().Pods(), ServiceInformer: a.api.all.Core().V1().Services(),

		Containers: a.engine, Streams: a.engine, EngineEvents: a.engine, Images: a.images, Builders: a.buildersFor,
		EngineHealth: func(err error) {
			if err == nil && down { // It may have been upgraded.
				err = a.describeEngine(ctx)
			} else if err != nil && !down {
				klog.FromContext(ctx).Error(err, "Lost Docker; pods are left as they are until it is back")
			}
			down = err != nil
			a.node.SetProblem("Docker", err)
		},
		Network: a.network, HostResolver: hostResolver, Clock: clock.RealClock{},
	})
}

func (a *agent) newEviction() *eviction.Watcher {
	info := a.info.Load()
	return &eviction.Watcher{
		Thresholds: a.thresholds(), Dirs: []string{a.DataDir, info.ImageDir, info.LogDir}, ImageDir: info.ImageDir,
		Memory: stats.HostMemory, Disk: stats.DiskOf, Processes: stats.HostProcesses, WrittenBytes: a.engine.WrittenBytes,
		Pods: a.pods.Pods, Evict: a.pods.Evict, CleanImages: a.images.CleanUp, Report: a.node.SetPressure,
	}
}

func (a *agent) serve(ctx context.Context) error {
	s := server.Server{
		Guard: server.NewGuard(a.NodeName, a.ClientCAs, a.api.AuthenticationV1().TokenReviews(), a.api.AuthorizationV1().SubjectAccessReviews()),
		Pods:  a.pods, Streams: a.engine, Images: a.engine,
		Stats: &stats.Collector{NodeName: a.NodeName, DataDir: a.DataDir, ImageDir: a.info.Load().ImageDir, Pods: a.pods.Pods},
	}
	return s.Serve(ctx, a.Listener, a.GetCertificate)
}
