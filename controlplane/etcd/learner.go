package etcd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"k8s.io/klog/v2"
)

const peerDialTimeout = 2 * time.Second

// startLearner starts a member that has just been admitted. etcd demands the exact list of members, which changes
// whenever several servers join at once.
func (c Config) startLearner(ctx context.Context) (*embed.Etcd, error) {
	var failure error
	var tried []string
	for deadline := time.Now().Add(changeTimeout); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(changeRetry) {
		members, err := c.askForMembers()
		if err != nil {
			return nil, err
		}
		self := slices.Index(members, new(peerURL(c.Peer)).String())
		if self < 0 {
			// The member that answered may lag.
			failure = errors.New("the other servers have no room for this one")
			continue
		}
		attempt := c
		if attempt.Others = slices.Delete(members, self, self+1); slices.Equal(attempt.Others, tried) {
			return nil, failure
		}
		tried = attempt.Others
		embedded, err := embed.StartEtcd(attempt.embed(klog.FromContext(ctx)))
		if err == nil {
			return embedded, nil
		}
		failure = errors.Join(err, os.RemoveAll(c.Dir))
	}
	return nil, errors.Join(failure, ctx.Err())
}

// askForMembers returns the URLs of all members, as the first of the others to answer has them.
func (c Config) askForMembers() (urls []string, _ error) {
	peers, err := transport.NewTransport(c.peerTLS(), peerDialTimeout)
	if err != nil {
		return nil, err
	}
	defer peers.CloseIdleConnections()
	cluster, err := etcdserver.GetClusterFromRemotePeers(nil, c.Others, peers)
	if err != nil {
		return nil, fmt.Errorf("none of %v answers: let that TCP port through between servers", c.Others)
	}
	return cluster.PeerURLs(), nil
}
