// Package roster knows a cluster's servers, which of them are up, and which one leads.
//
// A server that is up holds a key in the store, on a lease that it renews. The holder of the oldest key leads,
// and that key is the fence of its term. Renewing a lease writes nothing to disk, and a lone server needs none.
package roster

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/wake"
)

// Prefix starts all keys of the roster.
const Prefix = "/servers/"

const (
	knownPrefix = Prefix + "known/"
	upPrefix    = Prefix + "up/"

	leaseSeconds = 5
	renewal      = 1500 * time.Millisecond
	retry        = 250 * time.Millisecond
)

// ErrRemoved means that this server has been struck off.
var ErrRemoved = errors.New("this server was struck off")

// A Roster is one server's part in it.
type Roster struct {
	client *clientv3.Client
	self   Record
	// leased wakes the renewals.
	leased wake.Signal

	// entering guards shared and lease.
	entering sync.Mutex
	shared   bool
	lease    clientv3.LeaseID

	mu    sync.Mutex
	view  View
	stale chan struct{}
}

// New returns a roster that has not been entered. shared says whether other servers may be using the store.
func New(client *clientv3.Client, self Record, shared bool) *Roster {
	stale := make(chan struct{})
	return &Roster{client: client, self: self, shared: shared, leased: wake.New(), view: View{Stale: stale}, stale: stale}
}

// View returns the latest view.
func (r *Roster) View() View {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.view
}

// Enter says that this server is up. Among others, it goes to the back of the queue.
func (r *Roster) Enter(ctx context.Context) error {
	r.entering.Lock()
	defer r.entering.Unlock()
	if _, _, err := r.read(ctx); err != nil {
		return err
	}
	if !slices.ContainsFunc(r.View().Servers, func(s Server) bool { return s.Record == r.self }) {
		if err := r.Put(ctx, r.self); err != nil {
			return err
		}
	}
	held, err := r.client.Get(ctx, upPrefix+r.self.ID)
	// A lone server keeps its key, and so needs no room in the store in order to start.
	if err == nil && (r.shared || held.Count == 0 || held.Kvs[0].Lease != 0) {
		if _, err = r.client.Delete(ctx, upPrefix+r.self.ID); err == nil {
			err = r.hold(ctx)
		}
	}
	if err == nil {
		_, _, err = r.read(ctx)
	}
	return err
}

// Share must precede the admission of another server, which could otherwise never tell that this one is down.
func (r *Roster) Share(ctx context.Context) error {
	r.entering.Lock()
	defer r.entering.Unlock()
	if r.lease != clientv3.NoLease {
		return nil
	}
	r.shared = true
	return r.hold(ctx)
}

// hold writes this server's key. One that exists keeps its age, and with it the term.
func (r *Roster) hold(ctx context.Context) error {
	lease := clientv3.NoLease
	if r.shared {
		granted, err := r.client.Grant(ctx, leaseSeconds)
		if err != nil {
			return err
		}
		lease = granted.ID
	}
	if _, err := r.client.Put(ctx, upPrefix+r.self.ID, "", clientv3.WithLease(lease)); err != nil {
		return err
	}
	r.lease = lease
	r.leased.Raise()
	return nil
}

func (r *Roster) currentLease() clientv3.LeaseID {
	r.entering.Lock()
	defer r.entering.Unlock()
	return r.lease
}

// Put stores a record.
func (r *Roster) Put(ctx context.Context, record Record) error {
	value, err := json.Marshal(record)
	if err == nil {
		_, err = r.client.Put(ctx, knownPrefix+record.ID, string(value))
	}
	return err
}

// Remove strikes a server off, and ends its term.
func (r *Roster) Remove(ctx context.Context, record Record) error {
	record.Removed = true
	if err := r.Put(ctx, record); err != nil {
		return err
	}
	_, err := r.client.Delete(ctx, upPrefix+record.ID)
	return err
}

// Current returns a view that holds every change so far.
func (r *Roster) Current(ctx context.Context) (View, error) {
	response, err := r.client.Get(ctx, Prefix, clientv3.WithPrefix())
	if err != nil {
		return View{}, err
	}
	return r.parse(response)
}

// read brings the view up to date. It returns the view's revision, and whether this server is up in it.
func (r *Roster) read(ctx context.Context) (revision int64, up bool, _ error) {
	response, err := r.client.Get(ctx, Prefix, clientv3.WithPrefix())
	if err != nil {
		return 0, false, err
	}
	view, err := r.parse(response)
	if err != nil {
		return 0, false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if view.Term != r.view.Term || !slices.Equal(view.Servers, r.view.Servers) {
		close(r.stale)
		r.stale = make(chan struct{})
		view.Stale = r.stale
		r.view = view
	}
	return response.Header.Revision, slices.ContainsFunc(view.Servers, func(s Server) bool { return s.ID == r.self.ID && s.Up }), nil
}

// Run follows the roster, and enters again whenever this server has been taken for down. When ctx ends it leaves,
// so that another can lead at once.
func (r *Roster) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	defer renewing.Wait()
	defer stop()
	renewing.Go(func() { r.renew(ctx) })
	for failing := false; ctx.Err() == nil; {
		err := r.follow(ctx)
		if errors.Is(err, ErrRemoved) {
			return err
		} else if err != nil && ctx.Err() == nil {
			if !failing {
				klog.FromContext(ctx).Error(err, "Cannot tell the store that this server is up; retrying")
			}
			time.Sleep(retry)
		}
		failing = err != nil
	}
	return nil
}

// follow returns after the next change.
func (r *Roster) follow(ctx context.Context) error {
	revision, up, err := r.read(ctx)
	if err != nil {
		return err
	} else if !up {
		return r.Enter(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	<-r.client.Watch(ctx, Prefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1))
	return nil
}

// renew gives each try a short deadline. The client's own loop would wait on a dead leader until the lease is over.
func (r *Roster) renew(ctx context.Context) {
	for {
		var due <-chan time.Time
		lease := r.currentLease()
		if lease != clientv3.NoLease {
			due = time.After(renewal)
			try, cancel := context.WithTimeout(ctx, renewal)
			_, err := r.client.KeepAliveOnce(try, lease)
			if cancel(); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
				due = time.After(retry)
			}
		}
		select {
		case <-due:
		case <-r.leased:
		case <-ctx.Done():
			if lease != clientv3.NoLease {
				leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*retry)
				_, _ = r.client.Revoke(leaving, lease) // If this fails, it runs out.
				cancel()
			}
			return
		}
	}
}
