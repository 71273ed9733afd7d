package etcd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/client/pkg/v3/types"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcddir "go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/datadir"
)

const (
	spaceCheck = time.Minute
	// sparseChecks in a row must find the database mostly empty before it is rewritten, which holds up every request and
	// takes tens of MiB. They outlast two compactions: under steady writes each frees half, which is used again by the next.
	sparseChecks = 12
	// roomToWait is what the disk must have free, beyond the size of the copy, for the rewrite to be put off.
	roomToWait = 1 << 30
	// The database has headroom allocated beyond its end, so that it can finish a batch on a disk that another
	// program has just filled.
	maxBatchBytes, headroom = 4 << 20, 16 << 20
)

// wrote keeps the open batch small. Until it is committed, the disk looks emptier than it is.
func (m *Member) wrote(bytes int) {
	if m.unsettled.Add(int64(bytes)) > maxBatchBytes {
		m.unsettled.Store(0)
		m.server.Backend().ForceCommit()
		m.allocate()
	}
}

func (m *Member) allocate() {
	size := m.server.Backend().Size()
	if size+headroom/2 < m.allocated.Load() {
		return
	}
	if file, err := os.OpenFile(etcddir.ToBackendFileName(m.config.Dir), os.O_WRONLY, 0); err == nil {
		defer file.Close()
		if fileutil.Preallocate(file, size+headroom, false) == nil {
			m.allocated.Store(size + headroom)
		}
	}
}

// onFatal says what to do when etcd cannot go on because the disk is full. Other causes panic, which Open reports.
type onFatal struct {
	dir string
	log klog.Logger
}

func (f onFatal) OnWrite(entry *zapcore.CheckedEntry, _ []zapcore.Field) {
	if datadir.FreeBytes(f.dir) >= datadir.Reserve/2 {
		panic(entry.Message)
	}
	f.log.Error(nil, "The disk is full. No acknowledged write is lost: make room, and start Wherry again", "folder", f.dir)
	os.Exit(1)
}

// Reclaim gives back the room of a database that stays mostly empty, and makes a full store take writes again if
// its history or deleted objects were what filled it. etcd itself refuses them from then on, across restarts,
// until an operator lifts its alarm. Nobody could, as this store has no socket.
func (m *Member) Reclaim(ctx context.Context) {
	defer m.allocate()
	var err error
	size, used := m.server.Backend().Size(), m.server.Backend().SizeInUse()
	isDue := m.shrinkIsDue(size-used > max(used, m.server.Cfg.QuotaBackendBytes/64), uint64(used), datadir.FreeBytes(m.config.Dir))
	if alarms := m.ownAlarms(); len(alarms) > 0 {
		err = m.recoverFrom(ctx, alarms)
	} else if isDue {
		err = m.defragment()
	}
	if err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot make room in the store")
	}
}

// shrinkIsDue counts one check. It does not wait at the start, before this server takes requests, nor if the disk may soon lack room for the copy.
func (m *Member) shrinkIsDue(isSparse bool, used, freeOnDisk uint64) bool {
	if m.patience--; !isSparse {
		m.patience = sparseChecks
	}
	return isSparse && (m.patience <= 0 || freeOnDisk < used+roomToWait)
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
	defer m.allocated.Store(0)
	if err := m.server.Defragment(); err != nil {
		return fmt.Errorf("rewriting the database: %w", err)
	}
	return nil
}
