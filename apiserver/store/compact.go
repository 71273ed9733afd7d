package store

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

// historyWindow is the least time for which a watch or a paged list can resume from a resource version.
const historyWindow = 5 * time.Minute

// compactor drops old history. The library's writes a marker each round; this one leaves an idle
// store alone.
type compactor struct {
	kv        clientv3.KV
	compacted atomic.Int64
}

func (c *compactor) CompactRevision() int64 { return c.compacted.Load() }

func (c *compactor) run(ctx context.Context) {
	var previous int64
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		current, err := currentRevision(ctx, c.kv)
		if err == nil {
			err = c.compact(ctx, previous)
			previous = current
		}
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot compact the store")
		}
	}, historyWindow, 0.1, true)
}

func (c *compactor) compact(ctx context.Context, revision int64) error {
	if revision <= c.compacted.Load() {
		return nil
	}
	if _, err := c.kv.Compact(ctx, revision); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	c.compacted.Store(revision)
	return nil
}
