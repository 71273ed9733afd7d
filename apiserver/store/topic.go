package store

import (
	"context"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/value"
)

// maxQueuedBytes bounds what waits for a client that reads too slowly. Its watch is ended, and it
// resumes from the last version that it saw.
const maxQueuedBytes = 64 << 20

// A topic is the storage of one resource: the library's, with watches that are served from the feed.
type topic struct {
	storage.Interface
	feed *feed
	// root is the start of etcd's keys that the library leaves out. prefix begins with it, and is the resource's own.
	root, prefix string
	codec        runtime.Codec
	transformer  value.Transformer
	newObject    func() runtime.Object
	// indexedField is empty, or the field by which many clients watch.
	indexedField string
	indexedValue storage.IndexerFunc

	subscriptions map[route]sets.Set[*subscription]
	// changed is a revision after which nothing here has changed.
	changed int64
	// index is nil if there is no such field, or some object cannot be read.
	index   *index
	removed bool
}

// A route finds the subscriptions that a change may concern without asking them all: those to one key, those to one
// value of the indexed field, and with the zero route the rest.
type route struct {
	key, value string
	// fleet sets apart those of the rest that nodes keep.
	fleet bool
}

// A scope is the part of a topic that a request is about.
type scope struct {
	route
	// prefix is that of the topic or of a namespace, unless the route has a key.
	prefix string
}

func (t *topic) scopeOf(key string, opts storage.ListOptions) (scope, error) {
	key, err := storage.PrepareKey(strings.TrimSuffix(strings.TrimPrefix(t.prefix, t.root), "/"), key, opts.Recursive)
	if !opts.Recursive {
		return scope{key: t.root + key}, err
	}
	s := scope{prefix: t.root + key}
	if t.indexedField != "" && opts.Predicate.Field != nil {
		s.value, _ = opts.Predicate.Field.RequiresExactMatch(t.indexedField)
	}
	return s, err
}

// A subscription queues the changes of a scope for one watch.
type subscription struct {
	scope
	// since is the revision after which the queue begins. Nothing in the scope changed between quietSince and it.
	since, quietSince int64
	bookmarkTurn      uint
	// wake has a value once there is something to take. end stops the watch.
	wake chan struct{}
	end  context.CancelFunc

	queue []*change
	bytes int
}

func (t *topic) subscribe(s scope, end context.CancelFunc) *subscription {
	t.feed.mu.Lock()
	defer t.feed.mu.Unlock()
	t.feed.subscribed++
	sub := &subscription{scope: s, since: t.feed.revision, quietSince: t.changed, bookmarkTurn: t.feed.subscribed % bookmarkTurns, wake: make(chan struct{}, 1), end: end}
	if s.value != "" && t.index != nil {
		sub.quietSince = t.index.lastChange(s.value)
	}
	if t.subscriptions[s.route] == nil {
		t.subscriptions[s.route] = sets.New[*subscription]()
	}
	if t.subscriptions[s.route].Insert(sub); t.removed {
		end()
	}
	return sub
}

func (t *topic) unsubscribe(sub *subscription) {
	t.feed.mu.Lock()
	defer t.feed.mu.Unlock()
	if len(t.subscriptions[sub.route].Delete(sub)) == 0 {
		delete(t.subscriptions, sub.route)
	}
}

// take empties a subscription's queue. It also counts the subscriptions on the same route.
func (t *topic) take(sub *subscription) (queue []*change, crowd int) {
	t.feed.mu.Lock()
	defer t.feed.mu.Unlock()
	queue, sub.queue, sub.bytes = sub.queue, nil, 0
	return queue, len(t.subscriptions[sub.route])
}

// publish and the methods below it are called with the feed's lock.
func (t *topic) publish(c *change) {
	t.changed = c.revision
	var before, after string
	if t.index != nil {
		var err error
		if after, err = t.valueOf(c); err != nil {
			t.index = nil
		} else {
			before = t.index.move(c.key, after, c.revision)
		}
	}
	if t.indexedField != "" && t.index == nil {
		t.eachSubscription(func(sub *subscription) { sub.add(c) })
		return
	}
	for r := range sets.New(route{}, route{fleet: true}, route{key: c.key}, route{value: before}, route{value: after}) {
		for sub := range t.subscriptions[r] {
			sub.add(c)
		}
	}
}

// bookmark tells the subscriptions whose turn it is that they have had all up to a revision.
func (t *topic) bookmark(revision int64, turn uint) {
	mark := &change{revision: revision}
	t.eachSubscription(func(sub *subscription) {
		if sub.bookmarkTurn == turn {
			sub.add(mark)
		}
	})
}

// endAll queues nothing more for the watches. One may still send what it has, and that must not lead its client past a gap.
func (t *topic) endAll() {
	t.eachSubscription(func(sub *subscription) { sub.end() })
	clear(t.subscriptions)
}

func (t *topic) eachSubscription(visit func(*subscription)) {
	for _, subs := range t.subscriptions {
		for sub := range subs {
			visit(sub)
		}
	}
}

func (s scope) holds(key string) bool {
	return key == s.key || (s.key == "" && strings.HasPrefix(key, s.prefix))
}

func (sub *subscription) add(c *change) {
	if !c.isBookmark() && !sub.holds(c.key) {
		return
	}
	sub.queue = append(sub.queue, c)
	if sub.bytes += c.bytes; sub.bytes > maxQueuedBytes {
		sub.end()
	}
	select {
	case sub.wake <- struct{}{}:
	default:
	}
}
