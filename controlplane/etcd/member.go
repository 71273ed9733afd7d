// Package etcd provides the store: a member of an embedded cluster, or a client of the user's own.
package etcd

import (
	"cmp"
	"context"
	"errors"
	"expvar"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apiserver/store"
)

// DefaultQuota is the size at which the store takes no new data.
const DefaultQuota = 2 << 30

// Config describes a member.
type Config struct {
	Dir string
	// Name tells the member from the others.
	Name string
	// Quota is DefaultQuota if zero.
	Quota int64

	// Shared says that there are other members, or have been.
	Shared bool
	// Peer is where they reach this one. Nothing listens there while it is alone.
	Peer netip.AddrPort
	// PeerCert is the file with its certificate and key, and PeerCA that of the authority of all members.
	PeerCert, PeerCA string
	// Others holds the URLs of the members that have admitted this one, on its first start.
	Others []string
}

// A Member is this server's part of the embedded store. It has no socket for clients: its only one is in this process.
type Member struct {
	Client *clientv3.Client

	config   Config
	log      klog.Logger
	embedded *embed.Etcd
	server   *etcdserver.EtcdServer
	// shrunkAt is the revision at which shrinking last left the store full.
	shrunkAt int64
	// patience is how many more checks must find the database mostly empty.
	patience int
	// unsettled counts the bytes written since the last forced commit, and allocated those that the database has on disk.
	unsettled, allocated atomic.Int64
	// isolated is set while the log says that most members are out of reach.
	isolated atomic.Bool
	sole     solitude

	mu    sync.Mutex
	peers *http.Server
}

func (c Config) embed(log klog.Logger) *embed.Config {
	config := embed.NewConfig()
	config.Dir, config.Name = c.Dir, c.Name
	config.ListenPeerUrls, config.ListenClientUrls = nil, nil
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(
		zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), zapcore.AddSync(etcdLog{log}), zapcore.ErrorLevel),
		zap.WithFatalHook(onFatal{c.Dir, log})))
	// Each of these timers wakes an idle process. A lost leader is replaced after one to two election timeouts.
	config.TickMs, config.ElectionMs = 300, 1500
	// Writes are durable through the log, however long a batch stays open.
	config.BackendBatchInterval = 5 * time.Second
	config.AuthToken = ""
	// The log since the last snapshot is replayed at start. The catch-up entries stay in memory, and spare a
	// member that lags a copy of the whole store.
	if config.SnapshotCount, config.SnapshotCatchUpEntries = 500, 100; c.Shared {
		config.SnapshotCatchUpEntries = 2000
	}
	config.MaxWalFiles, config.MaxSnapFiles = 2, 2
	config.MaxRequestBytes, config.QuotaBackendBytes = store.MaxObjectBytes, cmp.Or(c.Quota, DefaultQuota)
	// A Service claims its node ports in one transaction.
	config.MaxTxnOps = 8192

	// A join that was given up leaves a learner, which must not hold up the next.
	config.MaxLearners = maxMembers
	config.PeerTLSInfo = c.peerTLS()
	config.AdvertisePeerUrls = []url.URL{peerURL(c.Peer)}
	config.InitialCluster = c.Name + "=" + config.AdvertisePeerUrls[0].String()
	for i, other := range c.Others {
		config.ClusterState = embed.ClusterStateFlagExisting
		config.InitialCluster += fmt.Sprintf(",other-%d=%s", i, other)
	}
	return config
}

// starting lets one member of a process start at a time, since raft's status is published only for the latest.
var starting sync.Mutex

// Open starts a member and replays its log. A member that is not alone takes requests only after Await.
func Open(ctx context.Context, config Config) (m *Member, err error) {
	starting.Lock()
	defer starting.Unlock()
	// etcd panics on many kinds of damage.
	defer func() {
		if cause := recover(); cause != nil {
			m, err = nil, fmt.Errorf("%v", cause)
		}
	}()
	if err := checkDatabase(config.Dir); err != nil {
		return nil, err
	}
	var embedded *embed.Etcd
	if len(config.Others) > 0 {
		embedded, err = config.startLearner(ctx)
	} else {
		embedded, err = embed.StartEtcd(config.embed(klog.FromContext(ctx)))
	}
	if err != nil {
		return nil, err
	}
	m = &Member{config: config, log: klog.FromContext(ctx), embedded: embedded, server: embedded.Server}
	m.Client = m.inProcessClient()
	if len(config.Others) == 0 {
		if err := m.replay(ctx); err != nil {
			m.Close()
			return nil, err
		}
		m.sole.set(!config.Shared && m.Alone())
	}
	return m, nil
}

// replay waits until the log is applied and, if this is the only voter, until it leads. Left alone, it would
// first sit out an election timeout, so it is sent the message that makes a follower campaign at once.
func (m *Member) replay(ctx context.Context) error {
	self := uint64(m.server.MemberID())
	retry := time.NewTicker(2 * time.Millisecond)
	defer retry.Stop()
	for {
		select {
		case <-m.server.ReadyNotify():
			return nil
		case <-m.server.StopNotify():
			return m.stopped()
		case <-ctx.Done():
			return ctx.Err()
		case <-retry.C:
		}
		if m.server.Lead() == self || !replayed(m.server) {
			continue
		}
		if slices.ContainsFunc(m.members(), func(other *membership.Member) bool { return !other.IsLearner && uint64(other.ID) != self }) {
			return nil
		}
		// A new leader looks for the term in the database, before the open batch would put it there.
		m.server.Backend().ForceCommit()
		if err := m.server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self}); err != nil {
			return err
		}
	}
}

// replayed reports whether both etcd and raft are through with the log. Raft panics if it campaigns after
// etcd has dropped replayed entries but before it has heard that they were applied.
func replayed(server *etcdserver.EtcdServer) bool {
	status := expvar.Get("raft.status").(expvar.Func).Value().(raft.Status)
	return status.Applied > 0 && status.Applied == status.GetCommit() && server.AppliedIndex() >= status.Applied
}

// ErrRemoved means that the other members have put this one out.
var ErrRemoved = errors.New("this member was removed")

func (m *Member) stopped() error {
	if !m.Alone() || m.config.Shared {
		// etcd stops by itself for nothing else, short of a panic.
		return ErrRemoved
	}
	return errors.New("it stopped by itself")
}

// Run looks after the member until ctx ends or the member does.
func (m *Member) Run(ctx context.Context) error {
	check := time.NewTicker(spaceCheck)
	defer check.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-m.server.StopNotify():
			return m.stopped()
		case <-check.C:
			m.Reclaim(ctx)
		}
	}
}

// Close stops the member. A leader first hands over to another.
func (m *Member) Close() {
	// Only raft would tell a late read that the database is closed.
	m.sole.set(false)
	_ = m.Client.Close() // It reports only its own cancellation.
	m.embedded.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.peers != nil {
		_ = m.peers.Close() // Nothing is left to serve.
	}
}

type etcdLog struct{ log klog.Logger }

func (l etcdLog) Write(line []byte) (int, error) {
	// Open returns the cause of a failed start, along with what to do.
	if detail := strings.TrimSpace(string(line)); !strings.HasPrefix(detail, "bootstrap failed") {
		l.log.Error(nil, "The store reports an error", "detail", detail)
	}
	return len(line), nil
}
