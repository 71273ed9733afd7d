package controlplane

import (
	"context"
	"errors"
	"expvar"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"go.etcd.io/bbolt"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/datadir"
)

const etcdFolder = "etcd"

// etcd is the embedded store. It listens nowhere: its only client is in this process.
type etcd struct {
	*embed.Etcd
	client *clientv3.Client
	// shrunkAt is the revision at which shrinking last left the store full.
	shrunkAt int64
}

func databasePath(dir *datadir.Dir) string { return dir.Path(etcdFolder, "member", "snap", "db") }

func storeExists(dir *datadir.Dir) bool {
	_, err := os.Stat(databasePath(dir))
	return err == nil && wal.Exist(dir.Path(etcdFolder, "member", "wal"))
}

func etcdConfig(dir string, quota int64, log klog.Logger) *embed.Config {
	config := embed.NewConfig()
	config.Dir = dir
	config.ListenPeerUrls, config.ListenClientUrls = nil, nil
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(
		zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), zapcore.AddSync(etcdLog{log}), zapcore.ErrorLevel),
		zap.WithFatalHook(zapcore.WriteThenPanic)))
	// Each of these timers wakes an idle process. Writes are durable through the log, however long a batch stays open.
	config.TickMs, config.ElectionMs = 1000, 5000
	config.BackendBatchInterval = 5 * time.Second
	config.AuthToken = ""
	config.WatchProgressNotifyInterval = time.Minute
	// The log since the last snapshot is replayed at start, and the catch-up entries stay in memory.
	config.SnapshotCount, config.SnapshotCatchUpEntries = 500, 100
	config.MaxWalFiles, config.MaxSnapFiles = 2, 2
	config.MaxRequestBytes, config.QuotaBackendBytes = store.MaxObjectBytes, quota
	// A Service claims its node ports in one transaction.
	config.MaxTxnOps = 8192
	return config
}

// starting lets one member of a process start at a time, since raft's status is published only for the latest.
var starting sync.Mutex

func startEtcd(ctx context.Context, dir *datadir.Dir, quota int64) (_ *etcd, err error) {
	starting.Lock()
	defer starting.Unlock()
	// etcd panics on many kinds of damage.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
		if err != nil && ctx.Err() == nil {
			err = fmt.Errorf("cannot open the store in %s (%w): if it is damaged, restore a copy of the data folder", dir.Path(etcdFolder), err)
		}
	}()
	if err := checkDatabase(databasePath(dir)); err != nil {
		return nil, err
	}
	server, err := embed.StartEtcd(etcdConfig(dir.Path(etcdFolder), quota, klog.FromContext(ctx)))
	if err != nil {
		return nil, err
	}
	if err := elect(ctx, server.Server); err != nil {
		server.Close()
		return nil, err
	}
	return &etcd{Etcd: server, client: inProcessClient(server.Server)}, nil
}

// checkDatabase finds a file that cannot be opened before etcd does, which panics on a goroutine of its own.
func checkDatabase(path string) error {
	if info, err := os.Stat(path); err != nil || info.Size() == 0 {
		return nil
	}
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return err
	}
	return db.Close()
}

// elect waits until the only member leads. Left alone, it would first sit out an election timeout, so
// it is sent the message that makes a follower campaign at once.
func elect(ctx context.Context, server *etcdserver.EtcdServer) error {
	self := uint64(server.MemberID())
	retry := time.NewTicker(2 * time.Millisecond)
	defer retry.Stop()
	for {
		select {
		case <-server.ReadyNotify():
			return nil
		case <-server.StopNotify():
			return errors.New("it stopped while starting")
		case <-ctx.Done():
			return ctx.Err()
		case <-retry.C:
			if server.Lead() == self || !replayed(server) {
				continue
			}
			// A new leader looks for the term in the database, before the open batch would put it there.
			server.Backend().ForceCommit()
			if err := server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self}); err != nil {
				return err
			}
		}
	}
}

// replayed reports whether both etcd and raft are through with the log. Raft panics if it campaigns after
// etcd has dropped replayed entries but before it has heard that they were applied.
func replayed(server *etcdserver.EtcdServer) bool {
	status := expvar.Get("raft.status").(expvar.Func).Value().(raft.Status)
	return status.Applied > 0 && status.Applied == status.GetCommit() && server.AppliedIndex() >= status.Applied
}

func (e *etcd) stop() {
	_ = e.client.Close() // It reports only its own cancellation.
	e.Close()
}

type etcdLog struct{ log klog.Logger }

func (l etcdLog) Write(line []byte) (int, error) {
	l.log.Error(nil, "The store reports an error", "detail", strings.TrimSpace(string(line)))
	return len(line), nil
}
