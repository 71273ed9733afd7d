package store

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

// An index finds keys by the value of one field, so that a node's pods are not sought among all pods.
// It leaves out the objects in which the field is empty.
type index struct {
	values  map[string]string
	buckets map[string]*bucket
	// emptied is a revision after which no value that now has no bucket had one.
	emptied int64
}

type bucket struct {
	keys    sets.Set[string]
	changed int64
}

// move notes the value that a key has from a revision on, and returns the one that it had.
func (x *index) move(key, value string, revision int64) string {
	before := x.values[key]
	delete(x.values, key)
	if b := x.buckets[before]; b != nil {
		if b.changed = revision; len(b.keys.Delete(key)) == 0 && value != before {
			delete(x.buckets, before)
			x.emptied = revision
		}
	}
	if value != "" {
		if x.buckets[value] == nil {
			x.buckets[value] = &bucket{keys: sets.New[string]()}
		}
		x.values[key], x.buckets[value].changed = value, revision
		x.buckets[value].keys.Insert(key)
	}
	return before
}

// lastChange returns a revision after which no object with a value has changed.
func (x *index) lastChange(value string) int64 {
	if b := x.buckets[value]; b != nil {
		return b.changed
	}
	return x.emptied
}

func (t *topic) valueOf(c *change) (string, error) {
	if c.after == nil {
		return "", nil
	}
	after, err := c.after()
	if err != nil {
		return "", err
	}
	return t.indexedValue(after.object), nil
}

// readIndex makes the index of a revision. There is none if an object cannot be decoded: a list
// that fails is better than one that tells a node its pod is gone.
func (t *topic) readIndex(ctx context.Context, revision int64) (*index, error) {
	if t.indexedField == "" {
		return nil, nil
	}
	x := &index{values: map[string]string{}, buckets: map[string]*bucket{}, emptied: revision}
	for kv, err := range t.scan(ctx, scope{prefix: t.prefix}, revision) {
		if err != nil {
			return nil, err
		}
		obj, undecodable := t.decode(kv, kv.ModRevision)
		if undecodable != nil {
			x = nil
			break
		}
		x.move(string(kv.Key), t.indexedValue(obj), revision)
	}
	return x, nil
}

// lookUp returns the keys of a scope in order, as they are at a revision that is at least the given one.
// It returns the revision 0 if the index is of no use.
func (t *topic) lookUp(ctx context.Context, s scope, atLeast int64) (keys []string, revision int64, _ error) {
	if s.value == "" {
		return nil, 0, nil
	}
	if current, err := t.feed.await(ctx, atLeast); !current {
		return nil, 0, err
	}
	t.feed.mu.Lock()
	defer t.feed.mu.Unlock()
	if t.index == nil {
		return nil, 0, nil
	}
	if b := t.index.buckets[s.value]; b != nil {
		keys = slices.Sorted(maps.Keys(b.keys))
	}
	return slices.DeleteFunc(keys, func(key string) bool { return !s.holds(key) }), t.feed.revision, nil
}
