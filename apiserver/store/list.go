package store

import (
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
)

// pageSize bounds what one read holds in memory.
const pageSize = 500

// GetList reads through the index where that narrows the search, and the answer is of the present and fits a page.
func (t *topic) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	s, scopeErr := t.scopeOf(key, opts)
	exact, continueKey, optionsErr := storage.ValidateListOptions(s.prefix, t.Versioner(), opts)
	atLeast, versionErr := t.Versioner().ParseResourceVersion(opts.ResourceVersion)
	if s.value == "" || exact != 0 || continueKey != "" || scopeErr != nil || optionsErr != nil || versionErr != nil {
		return t.Interface.GetList(ctx, key, opts, list)
	}
	objects, revision, err := t.present(ctx, s, int64(atLeast), opts.Predicate)
	if err != nil {
		return err
	}
	var items []runtime.Object
	for obj, err := range objects {
		if err != nil {
			return err
		}
		if items = append(items, obj); len(items) == int(opts.Predicate.Limit)+1 && opts.Predicate.Limit > 0 {
			return t.Interface.GetList(ctx, key, opts, list)
		}
	}
	if err := meta.SetList(list, items); err != nil {
		return err
	}
	opts.Predicate.SetShardInfoOnList(list)
	return t.Versioner().UpdateList(list, uint64(revision), "", nil)
}

// present returns the selected objects of a scope as they are now, and the revision of that moment.
func (t *topic) present(ctx context.Context, s scope, atLeast int64, selection storage.SelectionPredicate) (iter.Seq2[runtime.Object, error], int64, error) {
	now, err := currentRevision(ctx, t.feed.client)
	if err != nil {
		return nil, 0, err
	} else if now < atLeast {
		return nil, 0, storage.NewTooLargeResourceVersionError(uint64(atLeast), uint64(now), 1)
	}
	keys, revision, err := t.lookUp(ctx, s, now)
	parts := make([]scope, len(keys))
	for i, key := range keys {
		parts[i].key = key
	}
	if revision == 0 {
		parts, revision = []scope{s}, now
	}
	return func(yield func(runtime.Object, error) bool) {
		for _, part := range parts {
			for kv, err := range t.scan(ctx, part, revision) {
				var obj runtime.Object
				var matches bool
				if err == nil {
					obj, err = t.decode(kv, kv.ModRevision)
				}
				if err == nil {
					matches, err = selection.Matches(obj)
				}
				if (err != nil || matches) && (!yield(obj, err) || err != nil) {
					return
				}
			}
		}
	}, revision, err
}

// span returns etcd's first key for a scope, and the option that says where it ends.
func (s scope) span() (string, clientv3.OpOption) {
	if s.key != "" {
		return s.key, clientv3.WithRange("")
	}
	return s.prefix, clientv3.WithRange(clientv3.GetPrefixRangeEnd(s.prefix))
}

// scan reads all that a scope's keys held at a revision.
func (t *topic) scan(ctx context.Context, s scope, revision int64) iter.Seq2[*mvccpb.KeyValue, error] {
	return func(yield func(*mvccpb.KeyValue, error) bool) {
		for from, to := s.span(); ; {
			page, err := t.feed.client.Get(ctx, from, to, clientv3.WithRev(revision), clientv3.WithLimit(pageSize))
			if err != nil {
				yield(nil, err)
				return
			}
			for _, kv := range page.Kvs {
				if !yield(kv, nil) {
					return
				}
				from = string(kv.Key) + "\x00"
			}
			if !page.More {
				return
			}
		}
	}
}
