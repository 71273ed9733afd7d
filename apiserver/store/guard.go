package store

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
)

// A Fence is a key as it was created at one revision. It stands for a term of leadership.
type Fence struct {
	Key     string
	Created int64
}

type fenceKey struct{}

// WithFence makes every write under a context depend on a fence. The two are one transaction, so no write of
// a deposed leader is stored after the term's end, however long it was under way.
func WithFence(ctx context.Context, fence Fence) context.Context {
	return context.WithValue(ctx, fenceKey{}, fence)
}

var errDeposed = &apierrors.StatusError{ErrStatus: metav1.Status{
	Status: metav1.StatusFailure, Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden,
	Message: "the write comes from a leader whose term has ended",
	Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: cluster.TermEndedCause}}},
}}

// A disk is the folder of an embedded store, or empty if the store is elsewhere.
type disk string

// New objects are refused first. Changes go on for a while, since deleting an object often takes some.
const roomToCreate, roomToChange = datadir.Reserve, datadir.Reserve / 2

func (d disk) check(room uint64) error {
	if d == "" || datadir.FreeBytes(string(d)) >= room {
		return nil
	}
	return full(fmt.Sprintf("the server's disk has less than %d MiB free, so it takes no new data: make room for its data folder", room>>20))
}

// guarded returns a client whose transactions obey fences and spare the disk's reserve.
func guarded(client *clientv3.Client, d disk) *clientv3.Client {
	own := clientv3.NewCtxClient(client.Ctx())
	own.KV, own.Lease, own.Watcher = guardedKV{client.KV, d}, client.Lease, client.Watcher
	return own
}

type guardedKV struct {
	clientv3.KV
	disk disk
}

func (kv guardedKV) Txn(ctx context.Context) clientv3.Txn { return &guardedTxn{ctx: ctx, kv: kv} }

type guardedTxn struct {
	ctx             context.Context
	kv              guardedKV
	conditions      []clientv3.Cmp
	then, otherwise []clientv3.Op
}

func (t *guardedTxn) If(conditions ...clientv3.Cmp) clientv3.Txn {
	t.conditions = conditions
	return t
}

func (t *guardedTxn) Then(ops ...clientv3.Op) clientv3.Txn {
	t.then = ops
	return t
}

func (t *guardedTxn) Else(ops ...clientv3.Op) clientv3.Txn {
	t.otherwise = ops
	return t
}

func (t *guardedTxn) Commit() (*clientv3.TxnResponse, error) {
	if slices.ContainsFunc(t.then, clientv3.Op.IsPut) {
		if err := t.kv.disk.check(roomToChange); err != nil {
			return nil, err
		}
	}
	txn := t.kv.KV.Txn(t.ctx)
	fence, fenced := t.ctx.Value(fenceKey{}).(Fence)
	if !fenced {
		return txn.If(t.conditions...).Then(t.then...).Else(t.otherwise...).Commit()
	}
	// Were the fence one more condition, its failure would look like a conflict, and be retried for ever.
	outer, err := txn.If(clientv3.Compare(clientv3.CreateRevision(fence.Key), "=", fence.Created)).
		Then(clientv3.OpTxn(t.conditions, t.then, t.otherwise)).Commit()
	if err != nil {
		return nil, err
	} else if !outer.Succeeded {
		return nil, errDeposed
	}
	inner := outer.Responses[0].GetResponseTxn()
	inner.Header = outer.Header
	return (*clientv3.TxnResponse)(inner), nil
}
