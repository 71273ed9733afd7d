package controlplane

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// storeQuota is the size at which the store takes no new data.
	storeQuota = 2 << 30
	spaceCheck = time.Minute
)

// keepWritable reclaims space whenever the store has filled up, until ctx ends.
func (e *etcd) keepWritable(ctx context.Context) {
	wait.UntilWithContext(ctx, e.reclaim, spaceCheck)
}

// reclaim makes a full store take writes again, if its history or deleted objects were what filled it.
// etcd itself refuses them from then on, across restarts, until an operator lifts its alarm. Nobody could,
// as this store has no socket.
func (e *etcd) reclaim(ctx context.Context) {
	alarm, revision := e.spaceAlarm(), e.Server.KV().Rev()
	if alarm == nil || revision == e.shrunkAt {
		return
	}
	log := klog.FromContext(ctx)
	err := e.shrink(ctx, revision)
	switch size := e.Server.Backend().Size(); {
	case err != nil:
	case size > e.Server.Cfg.QuotaBackendBytes/10*9:
		// With less room, the whole file would soon be rewritten again.
		e.shrunkAt = revision
		log.Error(nil, "The store is full, and takes no new data until objects are deleted", "bytes", size)
	default:
		if _, err = e.client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm)); err == nil {
			log.Info("The store was full, and has dropped its history to make room", "bytes", size)
		}
	}
	if err != nil && ctx.Err() == nil {
		log.Error(err, "Cannot make room in the full store")
	}
}

// spaceAlarm is nil unless the store refuses writes for lack of room.
func (e *etcd) spaceAlarm() *pb.AlarmMember {
	for _, alarm := range e.Server.Alarms() {
		if alarm.Alarm == pb.AlarmType_NOSPACE {
			return alarm
		}
	}
	return nil
}

func (e *etcd) shrink(ctx context.Context, revision int64) error {
	if _, err := e.client.Compact(ctx, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("dropping history: %w", err)
	}
	if err := e.Server.Defragment(); err != nil {
		return fmt.Errorf("rewriting the database: %w", err)
	}
	return nil
}
