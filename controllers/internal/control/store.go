package control

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// An Object is a pointer to an API type. Nil stands for one that does not exist.
type Object interface {
	comparable
	client.Object
}

// A Store is the shared cache of one kind. What it returns is shared too, and must not be changed.
type Store[T Object] struct{ *watched }

// Cache returns the store of a built-in kind.
func (m *Manager) Cache[T Object]() Store[T] {
	example := reflect.New(reflect.TypeFor[T]().Elem()).Interface().(T)
	return Store[T]{m.declare(example)}
}

// MetadataCache returns a store for a kind whose content is too large or too secret to keep.
func (m *Manager) MetadataCache(kind schema.GroupVersionKind) Store[*metav1.PartialObjectMetadata] {
	return Store[*metav1.PartialObjectMetadata]{m.declare(metadataOf(kind))}
}

// Get returns an object, or nil.
func (s Store[T]) Get(namespace, name string) T {
	obj, _ := s.get(namespace, name).(T)
	return obj
}

// All returns every object, in no order.
func (s Store[T]) All() []T { return typed[T](s.informer.GetIndexer().List()) }

// In returns the objects of a namespace.
func (s Store[T]) In(namespace string) []T { return s.by(toolscache.NamespaceIndex, namespace) }

// ControlledBy returns the objects whose controller is the given one.
func (s Store[T]) ControlledBy(owner client.Object) []T {
	var children []T
	for _, child := range s.by(byOwner, string(owner.GetUID())) {
		if metav1.IsControlledBy(child, owner) && child.GetNamespace() == owner.GetNamespace() {
			children = append(children, child)
		}
	}
	return children
}

// Index returns a look-up by the given keys. Callers that use one name share one index.
func (s Store[T]) Index(name string, keys func(T) []string) func(key string) []T {
	if _, exists := s.informer.GetIndexer().GetIndexers()[name]; !exists {
		s.m.Check("indexing by "+name, s.informer.AddIndexers(toolscache.Indexers{
			name: func(obj any) ([]string, error) { return keys(obj.(T)), nil },
		}))
	}
	return func(key string) []T { return s.by(name, key) }
}

// OnChange calls a function, which must not block, after each change. Old is nil for an object that is
// new, and now for one that is gone.
func (s Store[T]) OnChange(changed func(old, now T)) {
	s.handlers = append(s.handlers, func(old, now client.Object) {
		before, _ := old.(T)
		after, _ := now.(T)
		changed(before, after)
	})
}

// OnEither calls a function with each side of a change that exists.
func (s Store[T]) OnEither(touched func(T)) {
	s.handlers = append(s.handlers, func(old, now client.Object) {
		for _, side := range []client.Object{old, now} {
			if side != nil {
				touched(side.(T))
			}
		}
	})
}

func (s Store[T]) by(index, key string) []T {
	found, _ := s.informer.GetIndexer().ByIndex(index, key) // Only an unknown index fails.
	return typed[T](found)
}

func typed[T any](items []any) []T {
	out := make([]T, len(items))
	for i, item := range items {
		out[i] = item.(T)
	}
	return out
}

// watched is the one informer of a kind.
type watched struct {
	m        *Manager
	kind     schema.GroupVersionKind
	goType   reflect.Type
	informer toolscache.SharedIndexInformer
	// declared kinds are those that a controller asked for. The others come and go with discovery.
	declared bool
	handlers []func(old, now client.Object)

	changes bells
}

func (m *Manager) declare(example client.Object) *watched {
	kind, err := m.Live.GroupVersionKindFor(example)
	w := m.lookup(kind.GroupKind())
	if w != nil && w.goType != reflect.TypeOf(example) {
		err = errors.New("it is wanted both whole and as metadata")
	}
	if w == nil && err == nil && m.setupErr == nil {
		// A server that has just started may not list all its groups yet.
		_ = wait.PollUntilContextTimeout(m.setup, 10*time.Millisecond, 10*time.Second, true, func(ctx context.Context) (bool, error) {
			if w, err = m.watch(ctx, kind, example, true); meta.IsNoMatchError(err) {
				m.Kinds.Mapper.Reset()
				return false, nil
			}
			return true, nil
		})
	}
	m.Check("watching "+kind.Kind, err)
	if w == nil { // Run will refuse to start, but set-up goes on.
		w = &watched{m: m, informer: toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, example, 0, toolscache.Indexers{})}
	}
	return w
}

func (m *Manager) watch(ctx context.Context, kind schema.GroupVersionKind, example client.Object, declared bool) (*watched, error) {
	informer, err := m.cache.GetInformer(ctx, example, cache.BlockUntilSynced(false))
	if err != nil {
		return nil, err
	}
	w := &watched{m: m, kind: kind, goType: reflect.TypeOf(example), informer: informer.(toolscache.SharedIndexInformer), declared: declared}
	m.mu.Lock()
	m.watched[kind.GroupKind()] = w
	m.mu.Unlock()
	// One handler serves all controllers, since each costs goroutines and a buffer.
	_, err = informer.AddEventHandlerWithOptions(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(obj any) { w.notify(nil, obj) },
		UpdateFunc: w.notify,
		DeleteFunc: func(obj any) {
			if last, ok := obj.(toolscache.DeletedFinalStateUnknown); ok {
				obj = last.Obj
			}
			w.notify(obj, nil)
		},
	}, toolscache.HandlerOptions{Logger: &m.log})
	return w, err
}

func (w *watched) notify(old, now any) {
	before, _ := old.(client.Object)
	after, _ := now.(client.Object)
	if before != nil && after != nil && before.GetUID() != after.GetUID() {
		// The watch was down while one object took the name of another.
		w.notify(before, nil)
		before = nil
	}
	if before == nil && after == nil {
		return
	}
	w.changes.ring(cmp.Or(after, before).GetName())
	for _, handle := range w.handlers {
		handle(before, after)
	}
	for _, observe := range w.m.observers {
		observe(w.kind.GroupKind(), before, after)
	}
}

func (w *watched) get(namespace, name string) client.Object {
	item, _, _ := w.informer.GetIndexer().GetByKey(toolscache.NewObjectName(namespace, name).String())
	obj, _ := item.(client.Object)
	return obj
}

func (m *Manager) lookup(kind schema.GroupKind) *watched {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.watched[kind]
}

func (m *Manager) allWatched() []*watched {
	m.mu.RLock()
	defer m.mu.RUnlock()
	all := make([]*watched, 0, len(m.watched))
	for _, w := range m.watched {
		all = append(all, w)
	}
	return all
}

// OnAnyChange is OnChange for every kind that the API serves, custom ones included. Objects of kinds
// that no controller declared come as metadata.
func (m *Manager) OnAnyChange(changed func(kind schema.GroupKind, old, now client.Object)) {
	m.observers = append(m.observers, changed)
}

// Cached returns an object of any kind, or nil if the cache does not have it.
func (m *Manager) Cached(kind schema.GroupKind, namespace, name string) client.Object {
	if w := m.lookup(kind); w != nil {
		return w.get(namespace, name)
	}
	return nil
}

// CachedIn returns a namespace's objects of any kind, and whether that kind's cache is full.
func (m *Manager) CachedIn(kind schema.GroupKind, namespace string) ([]client.Object, bool) {
	w := m.lookup(kind)
	if w == nil || !w.informer.HasSynced() {
		return nil, false
	}
	found, _ := w.informer.GetIndexer().ByIndex(toolscache.NamespaceIndex, namespace)
	return typed[client.Object](found), true
}

// Dependents calls a function with each cached object, of any kind, that names an owner.
func (m *Manager) Dependents(owner types.UID, each func(schema.GroupKind, client.Object)) {
	for _, w := range m.allWatched() {
		found, _ := w.informer.GetIndexer().ByIndex(byOwner, string(owner))
		for _, obj := range found {
			each(w.kind.GroupKind(), obj.(client.Object))
		}
	}
}

const byOwner = "owner"

func ownerKeys(obj any) ([]string, error) {
	var keys []string
	for _, ref := range obj.(metav1.Object).GetOwnerReferences() {
		keys = append(keys, string(ref.UID))
	}
	return keys, nil
}

func metadataOf(kind schema.GroupVersionKind) *metav1.PartialObjectMetadata {
	obj := &metav1.PartialObjectMetadata{}
	obj.SetGroupVersionKind(kind)
	return obj
}
