package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/datadir"
)

const spaceCheck = time.Minute

// Reclaim gives back the room that a mostly empty database takes, and makes a full store take writes again if
// its history or deleted objects were what filled it. etcd itself refuses them from then on, across restarts,
// until an operator lifts its alarm. Nobody could, as this store has no socket.
func (m *Member) Reclaim(ctx context.Context) {
	var err error
	database := m.server.Backend()
	if alarms := m.ownAlarms(); len(alarms) > 0 {
		err = m.recoverFrom(ctx, alarms)
	} else if unused := database.Size() - database.SizeInUse(); unused > max(database.SizeInUse(), m.server.Cfg.QuotaBackendBytes/64) {
		err = m.defragment()
	}
	if err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot make room in the store")
	}
}

// Full reports whether the store refuses writes for lack of room.
func (m *Member) Full() bool { return len(m.spaceAlarms()) > 0 }

func (m *Member) spaceAlarms() []*pb.AlarmMember {
	return slices.DeleteFunc(m.server.Alarms(), func(alarm *pb.AlarmMember) bool { return alarm.Alarm != pb.AlarmType_NOSPACE })
}

// ownAlarms are those that no other member will see to.
func (m *Member) ownAlarms() []*pb.AlarmMember {
	return slices.DeleteFunc(m.spaceAlarms(), func(alarm *pb.AlarmMember) bool {
		id := types.ID(alarm.MemberID)
		return id != m.server.MemberID() && m.server.IsMemberExist(id)
	})
}

func (m *Member) recoverFrom(ctx context.Context, alarms []*pb.AlarmMember) error {
	revision, log := m.server.KV().Rev(), klog.FromContext(ctx)
	if revision == m.shrunkAt {
		return nil
	}
	if _, err := m.Client.Compact(ctx, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("dropping history: %w", err)
	}
	if err := m.defragment(); err != nil {
		return err
	}
	size := m.server.Backend().Size()
	if size > m.server.Cfg.QuotaBackendBytes/10*9 {
		// With less room, the whole file would soon be rewritten again.
		m.shrunkAt = revision
		log.Error(nil, "The store is full, and takes no new data until objects are deleted", "bytes", size)
		return nil
	}
	for _, alarm := range alarms {
		if _, err := m.Client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm)); err != nil {
			return err
		}
	}
	log.Info("The store was full, and has dropped its history to make room", "bytes", size)
	return nil
}

// defragment writes a copy of the database, and so must not begin on a disk that the copy would fill.
func (m *Member) defragment() error {
	m.server.Backend().ForceCommit()
	if needed := uint64(m.server.Backend().SizeInUse()) + datadir.Reserve/2; datadir.FreeBytes(m.config.Dir) < needed {
		return fmt.Errorf("rewriting the database needs %d MiB free on the disk of %s", needed>>20, m.config.Dir)
	}
	if err := m.server.Defragment(); err != nil {
		return fmt.Errorf("rewriting the database: %w", err)
	}
	return nil
}
