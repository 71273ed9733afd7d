package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"
)

// externalPrefix keeps Wherry's keys apart from whatever else a user's etcd holds.
const externalPrefix = "/wherry"

const (
	dialTimeout = 5 * time.Second
	// maxReconnectDelay replaces gRPC's two minutes, for which an outage would outlast etcd's return.
	maxReconnectDelay = 2 * time.Second
)

// External is an etcd that the user runs.
type External struct {
	Servers []string
	// CA, Cert and Key are paths. The last two are read at each connection, so they can be renewed.
	CA, Cert, Key string
}

// Validate says what is wrong with the flags.
func (e External) Validate() error {
	switch {
	case len(e.Servers) == 0 && e.CA+e.Cert+e.Key != "":
		return errors.New("--etcd-cafile, --etcd-certfile and --etcd-keyfile need --etcd-servers")
	case (e.Cert == "") != (e.Key == ""):
		return errors.New("--etcd-certfile and --etcd-keyfile go together")
	}
	for _, server := range e.Servers {
		if !strings.HasPrefix(server, "https://") {
			return fmt.Errorf("--etcd-servers takes https URLs, since whoever reaches etcd owns the cluster, but not %q", server)
		}
	}
	return nil
}

// A Remote is a connection to an External.
type Remote struct {
	Client *clientv3.Client

	// latest is the highest revision that etcd has shown, and rewound is closed once it shows a lower one.
	latest      atomic.Int64
	rewound     chan struct{}
	markRewound func()
}

var errRewound = errors.New("the etcd at --etcd-servers has lost changes: if it was restored, start Wherry again; if not, restore it from its own backup")

// Dial returns once a server has answered.
func (e External) Dial(ctx context.Context) (*Remote, error) {
	tlsConfig, err := transport.TLSInfo{CertFile: e.Cert, KeyFile: e.Key, TrustedCAFile: e.CA}.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("loading the certificates for etcd: %w", err)
	}
	r := &Remote{rewound: make(chan struct{})}
	r.markRewound = sync.OnceFunc(func() { close(r.rewound) })
	reconnect := grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: dialTimeout}
	reconnect.Backoff.MaxDelay = maxReconnectDelay
	r.Client, err = clientv3.New(clientv3.Config{
		Endpoints: e.Servers, TLS: tlsConfig, Logger: zap.NewNop(),
		// etcd drops a client that pings more often than every five seconds, and gRPC never does within ten.
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 3 * time.Second,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(reconnect), grpc.WithChainUnaryInterceptor(r.refuseRewound)},
	})
	if err != nil {
		return nil, err
	}
	if err := r.ping(ctx, true); err != nil {
		// Only a call that does not wait is told why there is no connection.
		cause := status.Convert(cmp.Or(r.ping(ctx, false), err)).Message()
		_ = r.Client.Close()
		return nil, fmt.Errorf("etcd does not answer at %s (%s): check that it runs, and the --etcd flags", strings.Join(e.Servers, ","), cause)
	}
	r.Client.KV = namespace.NewKV(r.Client.KV, externalPrefix)
	r.Client.Watcher = namespace.NewWatcher(r.Client.Watcher, externalPrefix)
	return r, nil
}

func (r *Remote) ping(ctx context.Context, wait bool) error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	_, err := pb.NewKVClient(r.Client.ActiveConnection()).Range(ctx, &pb.RangeRequest{Key: []byte(externalPrefix), CountOnly: true}, grpc.WaitForReady(wait))
	return err
}

// refuseRewound fails every call once etcd has come back empty, or from a backup. The caches would no longer
// match it, and agents that were shown an empty one would remove every pod.
func (r *Remote) refuseRewound(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	select {
	case <-r.rewound:
		return errRewound
	default:
	}
	known := r.latest.Load()
	if err := call(ctx, method, request, reply, conn, opts...); err != nil {
		return err
	}
	// Other answers may come from a member that lags.
	var revision int64
	switch reply := reply.(type) {
	case *pb.TxnResponse:
		revision = reply.GetHeader().GetRevision()
	case *pb.RangeResponse:
		if request.(*pb.RangeRequest).GetSerializable() {
			return nil
		}
		revision = reply.GetHeader().GetRevision()
	default:
		return nil
	}
	if revision < known {
		r.markRewound()
		return errRewound
	}
	for known < revision && !r.latest.CompareAndSwap(known, revision) {
		known = r.latest.Load()
	}
	return nil
}

// Run says in the log when etcd is lost and found, and ends with an error if it has lost changes.
func (r *Remote) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var following sync.WaitGroup
	defer following.Wait()
	defer cancel()
	following.Go(func() { r.followConnection(ctx) })
	select {
	case <-r.rewound:
		return errRewound
	case <-ctx.Done():
		return nil
	}
}

func (r *Remote) followConnection(ctx context.Context) {
	log, conn := klog.FromContext(ctx), r.Client.ActiveConnection()
	for lost := false; ctx.Err() == nil; {
		state := conn.GetState()
		switch err := r.ping(ctx, false); {
		case state == connectivity.TransientFailure && err != nil && !lost:
			log.Error(nil, "etcd does not answer, so the API waits for it. Pods keep running", "reason", status.Convert(err).Message())
			lost = true
		case err == nil && lost:
			log.Info("etcd answers again")
			lost = false
		}
		conn.WaitForStateChange(ctx, state)
	}
}
