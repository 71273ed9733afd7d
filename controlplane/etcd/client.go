package etcd

import (
	"context"
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy/adapter"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// inProcessClient is v3client.New without its deadlock. There, the client stops reading responses while it
// sends a request, and the server stops reading requests while its responses go unread, with next to no
// buffer between them. Cancelling some dozens of watches at once then freezes every watch for good.
func (m *Member) inProcessClient() *clientv3.Client {
	server := m.server
	client := v3client.New(server)
	_ = client.Watcher.Close() // It has no stream yet.
	client.Watcher = clientv3.NewWatchFromWatchClient(queuedWatches{adapter.WatchServerToWatchClient(v3rpc.NewWatchServer(server))}, client)
	client.KV = clientv3.NewKVFromKVClient(patientKV{adapter.KvServerToKvClient(v3rpc.NewQuotaKVServer(server)), m}, client)
	return client
}

// patientKV carries requests across an election.
type patientKV struct {
	pb.KVClient
	*Member
}

func (kv patientKV) Range(ctx context.Context, request *pb.RangeRequest, opts ...grpc.CallOption) (*pb.RangeResponse, error) {
	if !requiresLeader(ctx) && kv.sole.hold() {
		defer kv.sole.release()
		return kv.rangeAlone(ctx, request)
	}
	for {
		response, err := kv.KVClient.Range(ctx, request, opts...)
		switch {
		case errors.Is(err, rpctypes.ErrGRPCLeaderChanged):
			continue
		case err == nil && !request.GetSerializable() && kv.isolated.CompareAndSwap(true, false):
			kv.log.Info("Most servers answer again")
		case errors.Is(err, rpctypes.ErrGRPCTimeout) && kv.server.Lead() == 0 && kv.isolated.CompareAndSwap(false, true):
			kv.log.Error(nil, "The API waits, since most servers are down or out of reach. Pods keep running. "+LostQuorumAdvice)
		}
		return response, err
	}
}

// awaitLeader precedes each write. One that is sent to a dead leader is lost, which only a long timeout reveals,
// and unlike a read it cannot be repeated.
func (kv patientKV) awaitLeader(ctx context.Context) (err error) {
	if kv.server.Leader() != kv.server.MemberID() {
		_, err = kv.Range(ctx, &pb.RangeRequest{Key: []byte("/"), CountOnly: true})
	}
	return err
}

func (kv patientKV) Put(ctx context.Context, request *pb.PutRequest, opts ...grpc.CallOption) (*pb.PutResponse, error) {
	if err := kv.awaitLeader(ctx); err != nil {
		return nil, err
	}
	return kv.KVClient.Put(ctx, request, opts...)
}

func (kv patientKV) DeleteRange(ctx context.Context, request *pb.DeleteRangeRequest, opts ...grpc.CallOption) (*pb.DeleteRangeResponse, error) {
	if err := kv.awaitLeader(ctx); err != nil {
		return nil, err
	}
	return kv.KVClient.DeleteRange(ctx, request, opts...)
}

func (kv patientKV) Txn(ctx context.Context, request *pb.TxnRequest, opts ...grpc.CallOption) (*pb.TxnResponse, error) {
	if err := kv.awaitLeader(ctx); err != nil {
		return nil, err
	}
	defer kv.wrote(proto.Size(request))
	return kv.KVClient.Txn(ctx, request, opts...)
}

type queuedWatches struct{ pb.WatchClient }

func (c queuedWatches) Watch(ctx context.Context, opts ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	stream, err := c.WatchClient.Watch(ctx, opts...)
	return &queuedStream{Watch_WatchClient: stream}, err
}

// A queuedStream sends in order without making its caller wait.
type queuedStream struct {
	pb.Watch_WatchClient
	mu   sync.Mutex
	last chan struct{} // closed once the latest request has gone
}

func (s *queuedStream) Send(request *pb.WatchRequest) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous, sent := s.last, make(chan struct{})
	s.last = sent
	go func() {
		defer close(sent)
		if previous != nil {
			<-previous
		}
		_ = s.Watch_WatchClient.Send(request) // A broken stream shows in Recv.
	}()
	return nil
}
