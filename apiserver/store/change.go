package store

import (
	"bytes"
	"context"
	"io"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/value"
)

// A change is one write, shared by all the watches that it concerns. Without a key it is a bookmark.
type change struct {
	key      string
	revision int64
	bytes    int
	// before is nil for a creation, and after for a deletion. Each is decoded by the first watch to need it, since
	// that can mean calling a conversion webhook, for which the feed must not wait.
	before, after func() (*shared, error)
}

func (c *change) isBookmark() bool { return c.key == "" }

func (t *topic) newChange(event *clientv3.Event) *change {
	c := &change{key: string(event.Kv.Key), revision: event.Kv.ModRevision, bytes: len(event.Kv.Value) + len(event.PrevKv.GetValue())}
	side := func(kv *mvccpb.KeyValue) func() (*shared, error) {
		return sync.OnceValues(func() (*shared, error) {
			if kv == nil {
				return nil, rpctypes.ErrCompacted
			}
			obj, err := t.decode(kv, c.revision)
			return &shared{object: obj}, err
		})
	}
	if event.Type == clientv3.EventTypePut {
		c.after = side(event.Kv)
	}
	if !event.IsCreate() {
		c.before = side(event.PrevKv)
	}
	return c
}

// decode fails with an error that is fit for clients, since the cause may be theirs to mend: a conversion webhook, for one.
func (t *topic) decode(kv *mvccpb.KeyValue, revision int64) (obj runtime.Object, _ error) {
	plain, _, err := t.transformer.TransformFromStorage(context.Background(), kv.Value, value.DefaultContext(kv.Key))
	if err == nil {
		obj, err = runtime.Decode(t.codec, plain)
	}
	if err != nil {
		return nil, apierrors.NewInternalError(err)
	}
	return obj, t.Versioner().UpdateObject(obj, uint64(revision))
}

// eventFor returns the change as it looks to a watch that selects some objects. It has no type if that sees nothing.
func (c *change) eventFor(selection storage.SelectionPredicate) (watch.Event, error) {
	selected := func(side func() (*shared, error)) (*shared, error) {
		if side == nil {
			return nil, nil
		}
		s, err := side()
		if err != nil {
			return nil, err
		}
		if matches, err := selection.Matches(s.object); err != nil || !matches {
			return nil, err
		}
		return s, nil
	}
	after, err := selected(c.after)
	if err != nil {
		return watch.Event{}, err
	}
	if after != nil && c.before != nil && selection.Empty() {
		return watch.Event{Type: watch.Modified, Object: after}, nil
	}
	before, err := selected(c.before)
	switch {
	case err != nil || (before == nil && after == nil):
		return watch.Event{}, err
	case before == nil:
		return watch.Event{Type: watch.Added, Object: after}, nil
	case after == nil:
		return watch.Event{Type: watch.Deleted, Object: before}, nil
	}
	return watch.Event{Type: watch.Modified, Object: after}, nil
}

// A shared object goes to many clients, and is encoded once for each format that they ask for.
type shared struct {
	object runtime.Object

	mu      sync.Mutex
	encoded map[runtime.Identifier]func() ([]byte, error)
	lean    *shared
}

// withoutManagedFields is for the watches that every node keeps. No agent reads those.
func withoutManagedFields(obj runtime.Object) runtime.Object {
	s, isShared := obj.(*shared)
	if !isShared {
		if fields, hasFields := obj.(metav1.Object); hasFields {
			fields.SetManagedFields(nil)
		}
		return obj
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lean == nil {
		s.lean = &shared{object: withoutManagedFields(s.GetObject())}
	}
	return s.lean
}

var _ runtime.CacheableObject = &shared{}

func (s *shared) CacheEncode(format runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	s.mu.Lock()
	if s.encoded == nil {
		s.encoded = map[runtime.Identifier]func() ([]byte, error){}
	}
	if s.encoded[format] == nil {
		s.encoded[format] = sync.OnceValues(func() ([]byte, error) {
			var out bytes.Buffer
			err := encode(s.GetObject(), &out)
			return out.Bytes(), err
		})
	}
	encoded := s.encoded[format]
	s.mu.Unlock()
	data, err := encoded()
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}

// GetObject returns a copy, since encoders set the kind of what they are given.
func (s *shared) GetObject() runtime.Object        { return s.object.DeepCopyObject() }
func (s *shared) DeepCopyObject() runtime.Object   { return &shared{object: s.GetObject()} }
func (s *shared) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
