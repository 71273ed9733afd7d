package store

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdkube "go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Claims are the things that an object holds alone, such as a cluster IP: etcd keys with their values.
// They are written and removed in the object's own transaction. So no crash or second server can leak
// one or give it twice, and there is nothing to repair.
type Claims map[string][]byte

// A ClaimFunc returns the claims of an object. The keys must depend on nothing but the object.
type ClaimFunc func(runtime.Object) (Claims, error)

// ErrClaimed means that a write lost the race for one of its claims, and changed nothing.
var ErrClaimed = errors.New("another object took the same address or port first")

// Claimed reports whether some object holds key.
func (b *Backend) Claimed(ctx context.Context, key string) (bool, error) {
	found, err := b.client.Get(ctx, key, clientv3.WithCountOnly())
	if err != nil {
		return false, translate(ctx, err)
	}
	return found.Count > 0, nil
}

// ClaimedUnder returns the claimed keys that start with prefix.
func (b *Backend) ClaimedUnder(ctx context.Context, prefix string) (sets.Set[string], error) {
	found, err := b.client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, translate(ctx, err)
	}
	keys := sets.New[string]()
	for _, kv := range found.Kvs {
		keys.Insert(string(kv.Key))
	}
	return keys, nil
}

// claimingClient adds the changes of an object's claims to the transactions that write it.
type claimingClient struct {
	*etcdkube.Client
	codec    runtime.Codec
	claimsOf ClaimFunc
}

func (c claimingClient) OptimisticPut(ctx context.Context, key string, value []byte, revision int64, opts etcdkube.PutOptions) (etcdkube.PutResponse, error) {
	wanted, err := c.decode(value)
	if err != nil {
		return etcdkube.PutResponse{}, err
	}
	return c.commit(ctx, key, revision, clientv3.OpPut(key, string(value), clientv3.WithLease(opts.LeaseID)), wanted)
}

func (c claimingClient) OptimisticDelete(ctx context.Context, key string, revision int64, _ etcdkube.DeleteOptions) (etcdkube.DeleteResponse, error) {
	result, err := c.commit(ctx, key, revision, clientv3.OpDelete(key), nil)
	return etcdkube.DeleteResponse(result), err
}

// commit performs write if the object is still at revision and its new claims are free.
func (c claimingClient) commit(ctx context.Context, key string, revision int64, write clientv3.Op, wanted Claims) (etcdkube.PutResponse, error) {
	held, err := c.held(ctx, key)
	if err != nil {
		return etcdkube.PutResponse{}, err
	}
	conditions := []clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(key), "=", revision)}
	writes := []clientv3.Op{write}
	for claim, value := range wanted {
		if _, ours := held[claim]; !ours {
			conditions = append(conditions, clientv3.Compare(clientv3.CreateRevision(claim), "=", 0))
			writes = append(writes, clientv3.OpPut(claim, string(value)))
		}
	}
	for claim := range held {
		if _, kept := wanted[claim]; !kept {
			writes = append(writes, clientv3.OpDelete(claim))
		}
	}
	txn, err := c.Txn(ctx).If(conditions...).Then(writes...).Else(clientv3.OpGet(key)).Commit()
	if err != nil {
		return etcdkube.PutResponse{}, err
	}
	result := etcdkube.PutResponse{Succeeded: txn.Succeeded, Revision: txn.Header.Revision}
	if txn.Succeeded {
		return result, nil
	}
	var current *mvccpb.KeyValue
	if found := txn.Responses[0].GetResponseRange().Kvs; len(found) > 0 {
		current = found[0]
	}
	if current.GetModRevision() == revision {
		return etcdkube.PutResponse{}, ErrClaimed
	}
	result.KV = current
	return result, nil
}

// held returns the claims of the stored object. If that is not the revision being replaced, the
// transaction fails anyway.
func (c claimingClient) held(ctx context.Context, key string) (Claims, error) {
	stored, err := c.Get(ctx, key, etcdkube.GetOptions{})
	if err != nil || stored.KV == nil {
		return nil, err
	}
	return c.decode(stored.KV.Value)
}

func (c claimingClient) decode(value []byte) (Claims, error) {
	obj, err := runtime.Decode(c.codec, value)
	if err != nil {
		return nil, fmt.Errorf("reading an object's claims: %w", err)
	}
	return c.claimsOf(obj)
}
