package etcd

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// solitude lasts while a running member has never had another beside it. Such a member knows of every commit,
// so a read need not ask raft, where it would wait for later writes to reach the disk.
type solitude struct {
	mu    sync.RWMutex
	lasts bool
}

// hold reports whether it lasts. If so, it does until release.
func (s *solitude) hold() bool {
	if s.mu.RLock(); !s.lasts {
		s.mu.RUnlock()
		return false
	}
	return true
}

func (s *solitude) release() { s.mu.RUnlock() }

func (s *solitude) set(lasts bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lasts = lasts
}

// rangeAlone waits until all that is committed has been applied, since a watch hears of a write just before it can be read.
func (kv patientKV) rangeAlone(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	select {
	case <-kv.server.ApplyWaitCommit():
	case <-kv.server.StoppingNotify():
		return nil, rpctypes.ErrGRPCStopped
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	local := proto.CloneOf(request)
	local.Serializable = true
	return kv.KVClient.Range(ctx, local)
}

// requiresLeader reports whether a read is also meant to show that raft is at work.
func requiresLeader(ctx context.Context) bool {
	sent, _ := metadata.FromOutgoingContext(ctx)
	return len(sent.Get(rpctypes.MetadataRequireLeaderKey)) > 0
}
