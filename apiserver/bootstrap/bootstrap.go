// Package bootstrap keeps in place the objects that every cluster has.
package bootstrap

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/wake"
)

// The pause after a failure doubles from the first to the last of these.
const firstRetry, lastRetry = time.Second, time.Minute

// A Keeper creates the objects that are missing, and corrects the parts of them that the server owns.
type Keeper struct {
	Registry *registry.Registry
	Network  cluster.Network
	// Port is that of the API, on every server.
	Port uint16
	// ClientCA and FrontProxy are published for aggregated servers, to know their callers by.
	ClientCA   []byte
	FrontProxy FrontProxy

	deleted wake.Signal
	// servers is set while this server is the one that lists them.
	servers atomic.Pointer[[]cluster.Server]
}

// FrontProxy is how the server vouches for a caller when it passes a request to an aggregated server.
type FrontProxy struct {
	CA   []byte
	User string
}

// A task ensures one object.
type task func(context.Context, *registry.Registry) error

// ensure creates want if it is missing. If not, refresh, which may be nil, corrects what is stored.
func ensure[T registry.Object](want T, refresh func(stored T)) task {
	return func(ctx context.Context, r *registry.Registry) error {
		_, err := registry.Get[T](ctx, r, want.GetNamespace(), want.GetName())
		switch {
		case apierrors.IsNotFound(err):
			err = registry.Create(ctx, r, want.DeepCopyObject().(T))
		case err == nil && refresh != nil:
			err = registry.Update(ctx, r, want.GetNamespace(), want.GetName(), refresh)
		}
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("ensuring %T %s: %w", want, klog.KObj(want), err)
		}
		return nil
	}
}

// Start makes the first pass. What users have put in its way, an object or a full store, is left to Run:
// only a server that runs lets them take it away again.
func (k *Keeper) Start(ctx context.Context) error {
	err := k.ensureAll(ctx)
	if apierrors.IsInvalid(err) || store.IsFull(err) {
		k.deleted.Raise()
		return nil
	}
	return err
}

// ensureAll makes one pass.
func (k *Keeper) ensureAll(ctx context.Context) error {
	roles, err := roleTasks()
	if err != nil {
		return err
	}
	return k.run(ctx, slices.Concat(k.systemTasks(), k.endpointTasks(), roles))
}

// run does tasks together, so that their writes share a few syncs of the disk.
func (k *Keeper) run(ctx context.Context, tasks []task) error {
	var group errgroup.Group
	group.SetLimit(32)
	for _, task := range tasks {
		group.Go(func() error { return task(ctx, k.Registry) })
	}
	return group.Wait()
}

// Watch makes Run react to deletions that would cut pods off from the API or from DNS.
func (k *Keeper) Watch(factory informers.SharedInformerFactory) error {
	k.deleted = wake.New()
	handler := cache.ResourceEventHandlerFuncs{DeleteFunc: func(obj any) {
		if name, err := cache.DeletionHandlingObjectToName(obj); err == nil && isVital(name) {
			k.deleted.Raise()
		}
	}}
	for _, informer := range []cache.SharedIndexInformer{
		factory.Core().V1().Namespaces().Informer(), factory.Core().V1().Services().Informer(), factory.Discovery().V1().EndpointSlices().Informer(),
	} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
	}
	return nil
}

// Run restores deleted objects until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	delay := firstRetry
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.deleted:
		}
		if err := k.ensureAll(ctx); err == nil {
			delay = firstRetry
		} else if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot restore a system object")
			time.AfterFunc(delay, k.deleted.Raise)
			delay = min(2*delay, lastRetry)
		}
	}
}
