package store

import (
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/metadata"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/klog/v2"
)

// cacheThreshold is the number of open watches on a collection at which its watch cache starts.
//
// A cache holds every object and wakes each second, so fifty of them cost more than the rest of an
// idle server. A watch on etcd costs nothing while nothing changes, but decodes each change for itself.
// The cache therefore pays only once watchers are many, as they are with many nodes or operators. The
// few that Wherry itself keeps on one host stay below the threshold.
const cacheThreshold = 6

// onDemandCache serves a resource from etcd until its watch cache is worth having.
type onDemandCache struct {
	storage.Interface
	config cacher.Config

	watches atomic.Int32
	active  atomic.Pointer[activeCache]

	mu     sync.Mutex
	closed bool
	stop   func() // set once the cache has been started
}

type activeCache struct {
	storage.Interface
	// since is a revision from which the cache has every change.
	since uint64
}

func (c *onDemandCache) current() storage.Interface {
	if active := c.active.Load(); active != nil {
		return active
	}
	return c.Interface
}

func (c *onDemandCache) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	return c.current().Get(ctx, key, opts, out)
}

func (c *onDemandCache) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	return c.current().GetList(ctx, key, opts, out)
}

func (c *onDemandCache) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, update storage.UpdateFunc, suggestion runtime.Object) error {
	return c.current().GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, update, suggestion)
}

func (c *onDemandCache) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	from, err := c.Versioner().ParseResourceVersion(opts.ResourceVersion)
	if err != nil {
		return nil, apierrors.NewBadRequest("invalid resource version: " + err.Error())
	}
	if active := c.active.Load(); active != nil && (from == 0 || from >= active.since) {
		return active.Watch(ctx, key, opts)
	}
	opts.ProgressNotify = opts.Predicate.AllowWatchBookmarks
	// Watches with the same metadata share a stream. On the caches' stream, each request for progress that
	// one of them makes would send every client a bookmark, even those that have not allowed them.
	source, err := c.Interface.Watch(metadata.AppendToOutgoingContext(ctx, "source", "client"), key, opts)
	if err != nil {
		return nil, err
	}
	if !opts.Recursive {
		// etcd finds the watchers of a single key by index, so these cost little however many they are.
		return relay(ctx, source, func() {}), nil
	}
	if c.watches.Add(1) >= cacheThreshold {
		c.start(klog.FromContext(ctx))
	}
	return relay(ctx, source, func() { c.watches.Add(-1) }), nil
}

// start fills the cache in the background. Requests go to etcd until it is ready.
func (c *onDemandCache) start(log klog.Logger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.stop != nil {
		return
	}
	cache, err := cacher.NewCacherFromConfig(c.config)
	if err != nil {
		log.Error(err, "Cannot start a watch cache", "resource", c.config.GroupResource)
		return
	}
	delegator := cacher.NewCacheDelegator(cache, c.Interface)
	ctx, cancel := context.WithCancel(context.Background())
	var filling sync.WaitGroup
	filling.Go(func() {
		if cache.Wait(ctx) != nil {
			return
		}
		since, err := c.GetCurrentResourceVersion(ctx)
		if err != nil {
			log.Error(err, "Cannot use a watch cache", "resource", c.config.GroupResource)
			return
		}
		c.active.Store(&activeCache{Interface: delegator, since: since})
	})
	c.stop = func() {
		cancel()
		filling.Wait()
		delegator.Stop()
		cache.Stop()
	}
}

func (c *onDemandCache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	if c.stop != nil {
		c.stop()
	}
}
