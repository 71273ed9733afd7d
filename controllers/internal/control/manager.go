// Package control is what every controller stands on: typed views of one shared cache, work queues that
// sleep while idle, and writes that return once that cache shows them.
//
// The last of these replaces the usual bookkeeping of expectations. A reconciler's next pass always sees
// what its last pass did, however far the watch lags, so decisions can be plain functions of the cache.
package control

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/internal/events"
)

const (
	// stopTimeout bounds the wait for reconcilers to return.
	stopTimeout = 900 * time.Millisecond
	fieldOwner  = "kube-controller-manager"
)

// A Manager holds what controllers share. Declare caches and controllers on it, then call Run once.
// A declaration that fails is reported by Run, which keeps set-up code free of error handling.
type Manager struct {
	// Live bypasses the cache. For writes, prefer this package's functions, which wait for the cache.
	Live client.Client
	// Metadata reaches kinds whose Go type is not known.
	Metadata   metadata.Interface
	Config     *rest.Config
	HTTPClient *http.Client
	Kinds      *Kinds
	Clock      clock.PassiveClock

	cache    cache.Cache
	tasks    []func(context.Context) error
	log      logr.Logger
	events   *events.Queue
	setupErr error
	// setup is the context of NewManager, for the calls that declarations make.
	setup context.Context

	observers []func(kind schema.GroupKind, old, now client.Object)

	mu      sync.RWMutex
	watched map[schema.GroupKind]*watched
}

// NewManager returns a manager that opens no port and holds no election.
func NewManager(ctx context.Context, config *rest.Config) (*Manager, error) {
	config = rest.CopyConfig(config)
	config.WarningHandlerWithContext = rest.NoWarnings{} // They were meant for the author of the template.
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	m := &Manager{
		Config: config, HTTPClient: httpClient, Clock: clock.RealClock{},
		log: klog.FromContext(ctx), setup: ctx, watched: map[schema.GroupKind]*watched{},
	}
	if m.Kinds, err = newKinds(config, httpClient); err != nil {
		return nil, err
	}
	if m.Metadata, err = metadata.NewForConfigAndClient(config, httpClient); err != nil {
		return nil, err
	}
	m.Live, err = client.New(config, client.Options{HTTPClient: httpClient, Mapper: m.Kinds.Mapper, FieldOwner: fieldOwner, Log: m.log})
	if err != nil {
		return nil, err
	}
	// The library's own manager would add only a client that uses its global logger, which is not ours to set.
	m.cache, err = cache.New(config, cache.Options{
		HTTPClient: httpClient, Mapper: m.Kinds.Mapper, SyncPeriod: new(time.Duration(0)), DefaultTransform: newSlimmer().slim,
		NewInformer: func(lw toolscache.ListerWatcher, obj runtime.Object, _ time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			return newInformer(toolscache.ToListerWatcherWithContext(lw), obj, indexers, m.log)
		},
	})
	if err != nil {
		return nil, err
	}
	compact := rest.CopyConfig(config)
	compact.ContentType = runtime.ContentTypeProtobuf
	core, err := corev1client.NewForConfigAndClient(compact, httpClient)
	if err != nil {
		return nil, err
	}
	m.events = events.NewQueue(ctx, core)
	return m, nil
}

// Run runs the controllers until the context ends. It calls onReady once they work from full caches.
func (m *Manager) Run(ctx context.Context, onReady func()) error {
	m.Go(func(ctx context.Context) error {
		m.events.Run(klog.NewContext(ctx, m.log))
		return nil
	})
	m.followKinds()
	m.Go(func(context.Context) error {
		if onReady != nil {
			onReady()
		}
		return nil
	})
	err := m.setupErr
	if err == nil {
		err = m.runTasks(ctx)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (m *Manager) runTasks(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return m.cache.Start(ctx) })
	// This learns that the caches are full without the library's 100 ms poll.
	for _, w := range m.allWatched() {
		if w.declared {
			toolscache.WaitFor(ctx, "", w.informer.HasSyncedChecker())
		}
	}
	if ctx.Err() == nil {
		for _, task := range m.tasks {
			group.Go(func() error { return task(ctx) })
		}
	}
	stopped := make(chan error, 1)
	go func() { stopped <- group.Wait() }()
	<-ctx.Done()
	select {
	case err := <-stopped:
		return err
	case <-time.After(stopTimeout):
		return context.Cause(ctx)
	}
}

// Go has Run start a function once the caches are full. Its error ends the manager.
func (m *Manager) Go(run func(context.Context) error) { m.tasks = append(m.tasks, run) }

// Recorder returns a source of Events.
func (m *Manager) Recorder(component string) record.EventRecorder {
	return m.events.Recorder(corev1.EventSource{Component: component})
}

// Check makes Run fail if a step of set-up did.
func (m *Manager) Check(doing string, err error) {
	if err != nil {
		m.setupErr = errors.Join(m.setupErr, fmt.Errorf("%s: %w", doing, err))
	}
}
