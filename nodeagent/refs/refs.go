// Package refs follows the ConfigMaps and Secrets that the node's pods refer to. A node may read no others,
// so each has a watch of its own, shared by the pods that use it.
package refs

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	listTimeout = 30 * time.Second
	// The server may learn that a pod is on this node a moment after the node does, so the first retry is quick.
	firstRetry = 20 * time.Millisecond
	lastRetry  = 5 * time.Second
	// patience is how long a reader waits for a first answer before it is told of the failures.
	patience = time.Second
)

// Cache holds the objects that some pod has asked for. The zero value needs only a Client.
type Cache struct {
	Client corev1client.CoreV1Interface

	mu      sync.Mutex
	entries map[key]*entry
	watches sync.WaitGroup
}

type key struct{ kind, namespace, name string }

type entry struct {
	stop    context.CancelFunc
	settled chan struct{}
	settle  func()

	// Guarded by Cache.mu. A failure never replaces an answer: stale data serves better than none.
	readers  map[*Reader]bool
	answered bool
	object   runtime.Object
	version  string
	err      error
}

// Wait returns when every Reader is closed and the watches have ended.
func (c *Cache) Wait() { c.watches.Wait() }

// A Reader is one pod's view of the cache.
type Reader struct {
	cache     *Cache
	namespace string
	changed   func()
}

// Reader calls changed, which must not block, when an object that was read is created, updated or deleted.
func (c *Cache) Reader(namespace string, changed func()) *Reader {
	return &Reader{cache: c, namespace: namespace, changed: changed}
}

// ConfigMap returns a shared object, which must not be changed.
func (r *Reader) ConfigMap(ctx context.Context, name string) (*corev1.ConfigMap, error) {
	return read[*corev1.ConfigMap](ctx, r, "configmap", name, r.cache.Client.ConfigMaps(r.namespace))
}

// Secret returns a shared object, which must not be changed.
func (r *Reader) Secret(ctx context.Context, name string) (*corev1.Secret, error) {
	return read[*corev1.Secret](ctx, r, "secret", name, r.cache.Client.Secrets(r.namespace))
}

// Close ends the watches that no other Reader needs.
func (r *Reader) Close() {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	for k, e := range r.cache.entries {
		if delete(e.readers, r); len(e.readers) == 0 {
			e.stop()
			delete(r.cache.entries, k)
		}
	}
}

type client[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func read[Object, List runtime.Object](ctx context.Context, r *Reader, kind, name string, client client[List]) (none Object, _ error) {
	c, k := r.cache, key{kind, r.namespace, name}
	c.mu.Lock()
	e := c.entries[k]
	if e == nil {
		// The watch outlives this read, and ends with its last reader.
		watchCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
		e = &entry{stop: stop, settled: make(chan struct{}), readers: map[*Reader]bool{}}
		e.settle = sync.OnceFunc(func() { close(e.settled) })
		if c.entries == nil {
			c.entries = map[key]*entry{}
		}
		c.entries[k] = e
		c.watches.Go(func() { follow(watchCtx, c, e, name, client) })
	}
	e.readers[r] = true
	c.mu.Unlock()

	select {
	case <-e.settled:
	case <-ctx.Done():
		return none, ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !e.answered {
		// This is not wrapped, so that it cannot be taken for the object's absence.
		return none, fmt.Errorf("reading %s %q: %s", kind, name, e.err.Error())
	}
	object, ok := e.object.(Object)
	if !ok {
		return none, apierrors.NewNotFound(corev1.Resource(kind), name)
	}
	return object, nil
}

func follow[List runtime.Object](ctx context.Context, c *Cache, e *entry, name string, client client[List]) {
	first := time.Now()
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		began := time.Now()
		if err := listAndWatch(ctx, name, client, func(o runtime.Object) { c.store(e, o) }); err != nil {
			c.mu.Lock()
			e.err = err
			c.mu.Unlock()
			if time.Since(first) > patience {
				e.settle()
			}
		}
		if time.Since(began) > lastRetry {
			delay = firstRetry
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait.Jitter(delay, 0.5)):
		}
	}
}

// listAndWatch passes each state of the object to store, and nil while there is none.
func listAndWatch[List runtime.Object](ctx context.Context, name string, client client[List], store func(runtime.Object)) error {
	opts := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()}
	listCtx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	list, err := client.List(listCtx, opts)
	if err != nil {
		return err
	}
	var found runtime.Object
	if err := meta.EachListItem(list, func(o runtime.Object) error { found = o; return nil }); err != nil {
		return err
	}
	store(found)

	if opts.ResourceVersion, err = meta.NewAccessor().ResourceVersion(list); err != nil {
		return err
	}
	w, err := client.Watch(ctx, opts)
	if err != nil {
		return err
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		switch event.Type {
		case watch.Added, watch.Modified:
			store(event.Object)
		case watch.Deleted:
			store(nil)
		case watch.Error:
			return apierrors.FromObject(event.Object)
		}
	}
	return nil
}

func (c *Cache) store(e *entry, object runtime.Object) {
	var version string
	if m, ok := object.(metav1.Object); ok {
		version = m.GetResourceVersion()
		m.SetManagedFields(nil)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Readers who still wait for a first answer need no notice.
	news := e.answered && version != e.version || !e.answered && e.err != nil
	e.answered, e.object, e.version = true, object, version
	e.settle()
	if news {
		for r := range e.readers {
			r.changed()
		}
	}
}
