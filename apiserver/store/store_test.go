package store

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"pgregory.net/rapid"
)

func TestEtcdsErrorsBecomeStatuses(t *testing.T) {
	for cause, want := range map[error]int32{
		rpctypes.ErrRequestTooLarge: 413, rpctypes.ErrCompacted: 410, rpctypes.ErrTooManyRequests: 429, rpctypes.ErrNoSpace: 507,
		rpctypes.ErrNoLeader: 504, rpctypes.ErrTimeout: 504, rpctypes.ErrGRPCStopped: 504,
	} {
		status, ok := errors.AsType[*apierrors.StatusError](translate(t.Context(), cause))
		if !ok || status.ErrStatus.Code != want || strings.Contains(status.Error(), "etcd") {
			t.Errorf("%v became %v, want a %d that does not quote etcd", cause, status, want)
		}
	}
	if err := translate(t.Context(), storage.NewKeyNotFoundError("a", 0)); !storage.IsNotFound(err) {
		t.Errorf("an error for the registry to interpret became %v", err)
	}
}

func TestAWatchThatIsNotReadIsEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, end := context.WithCancel(t.Context())
		w := &watcher{sub: &subscription{end: end}, events: make(chan watch.Event, 1)}
		if err := w.send(ctx, watch.Event{}); err != nil {
			t.Fatal(err)
		}
		began := time.Now()
		if err := w.send(ctx, watch.Event{}); err == nil || time.Since(began) != slowWatcherLimit {
			t.Errorf("the second event got %v after %v", err, time.Since(began))
		}
	})
}

func TestAWatchThatFallsFarBehindIsEnded(t *testing.T) {
	ctx, end := context.WithCancel(t.Context())
	all := &topic{feed: &feed{}, subscriptions: map[route]sets.Set[*subscription]{}}
	sub, half := all.subscribe(scope{prefix: "/"}, end), &change{key: "/a", bytes: maxQueuedBytes / 2}
	for range 3 {
		all.publish(half)
		all.publish(half)
		all.take(sub)
	}
	if ctx.Err() != nil {
		t.Fatal("a watch that keeps up was ended")
	}
	for range 3 {
		all.publish(half)
	}
	if ctx.Err() == nil {
		t.Error("the queue grows without bound")
	}
}

// A muteWatcher stands for an etcd that ignores requests for progress, as it does while a watch is behind.
type muteWatcher struct{ clientv3.Watcher }

func (muteWatcher) RequestProgress(context.Context) error { return nil }

func TestAWaitForTheFeedEndsWithNoTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := clientv3.NewCtxClient(t.Context())
		client.Watcher = muteWatcher{}
		f, began := newFeed(client), time.Now()
		close(f.started)
		const lag = progressPoll / 7
		go func() {
			for revision := range int64(3) {
				time.Sleep(lag)
				f.handOn(&clientv3.WatchResponse{Header: &etcdserverpb.ResponseHeader{Revision: revision + 1}})
			}
		}()
		if done, err := f.await(t.Context(), 3); !done || err != nil || time.Since(began) != 3*lag {
			t.Errorf("got %t and %v after %v, want true after %v", done, err, time.Since(began), 3*lag)
		}
	})
}

func TestWatchesGetTheirBookmarksInTurns(t *testing.T) {
	const perTurn = 10
	all := &topic{feed: &feed{}, subscriptions: map[route]sets.Set[*subscription]{}}
	var waiting []*subscription
	for range perTurn * bookmarkTurns {
		waiting = append(waiting, all.subscribe(scope{prefix: "/"}, func() {}))
	}
	for turn := range uint(bookmarkTurns) {
		before := len(waiting)
		all.bookmark(1, turn)
		if waiting = slices.DeleteFunc(waiting, func(sub *subscription) bool { return len(sub.queue) > 0 }); before-len(waiting) != perTurn {
			t.Errorf("in turn %d, %d watches got their first bookmark, want %d", turn, before-len(waiting), perTurn)
		}
	}
}

const (
	crowd = 500
	// crowdPause is what one change owes in such a crowd.
	crowdPause = crowd * nodePause
)

// watchInCrowd follows a topic beside others, until the test ends. The function that it returns makes a change.
func watchInCrowd(t *testing.T, own, others route) (w *watcher, write func()) {
	ctx, end := context.WithCancel(t.Context())
	all := &topic{feed: &feed{}, subscriptions: map[route]sets.Set[*subscription]{}}
	for range crowd {
		all.subscribe(scope{others, "/elsewhere"}, func() {})
	}
	w = &watcher{topic: all, sub: all.subscribe(scope{own, "/"}, end), selection: storage.Everything, events: make(chan watch.Event, 1000)}
	var following sync.WaitGroup
	t.Cleanup(following.Wait)
	following.Go(func() { _ = w.follow(ctx) })
	return w, func() {
		all.feed.mu.Lock()
		defer all.feed.mu.Unlock()
		all.publish(&change{key: "/a", revision: 1, after: func() (*shared, error) { return &shared{object: &corev1.Service{}}, nil }})
	}
}

func TestOnlyAFleetOfNodesGetsChangesInBatches(t *testing.T) {
	atOnce := make([]time.Duration, nodeCredit+3)
	for name, test := range map[string]struct {
		own, others route
		want        []time.Duration
	}{
		"a node among nodes":     {route{fleet: true}, route{fleet: true}, append(make([]time.Duration, nodeCredit+1), crowdPause, crowdPause)},
		"a node among operators": {route{fleet: true}, route{}, atOnce},
		"an operator":            {route{}, route{fleet: true}, atOnce},
	} {
		synctest.Test(t, func(t *testing.T) {
			w, write := watchInCrowd(t, test.own, test.others)
			for _, when := range []string{"at first", "after a lull"} {
				w.topic.publish(&change{revision: 1}) // A bookmark must not count.
				synctest.Wait()
				var waits []time.Duration
				for range test.want {
					began := time.Now()
					write()
					<-w.events
					waits = append(waits, time.Since(began).Round(time.Millisecond))
				}
				if !slices.Equal(waits, test.want) {
					t.Errorf("%s, %s waited %v for changes in a row, want %v", when, name, waits, test.want)
				}
				time.Sleep((nodeCredit + 1) * crowdPause)
			}
		})
	}
}

func TestOnlyAQuickStreamIsBatchedAndNoChangeWaitsLong(t *testing.T) {
	const length, recovery, longestWait = time.Minute, 3 * time.Second, nodeCredit * crowdPause
	synctest.Test(t, func(t *testing.T) {
		w, write := watchInCrowd(t, route{fleet: true}, route{fleet: true})
		var unsent []time.Time
		// The slow stream comes last, to show that batches end without a lull.
		for _, gap := range []time.Duration{crowdPause / 20, crowdPause / 2, crowdPause * 3 / 2} {
			var batches int
			for began := time.Now(); time.Since(began) < length; time.Sleep(gap) {
				write()
				synctest.Wait()
				if unsent = append(unsent, time.Now()); len(w.events) > 0 {
					batches++
				}
				for len(w.events) > 0 {
					<-w.events
					if waited := time.Since(unsent[0]); waited > longestWait+gap {
						t.Fatalf("with changes %v apart, one waited %v", gap, waited)
					}
					unsent = unsent[1:]
				}
				if gap > crowdPause && time.Since(began) > recovery && len(unsent) > 0 {
					t.Fatalf("changes %v apart still wait after %v", gap, time.Since(began))
				}
			}
			if most := int(length/longestWait) + 2*nodeCredit; gap < crowdPause && batches > most {
				t.Errorf("changes %v apart came in %d batches, want at most %d", gap, batches, most)
			}
		}
	})
}

func TestAWatchThatWasEndedForAGapGetsNothingFromBeyondIt(t *testing.T) {
	all := &topic{feed: &feed{}, subscriptions: map[route]sets.Set[*subscription]{}}
	ended := all.subscribe(scope{prefix: "/"}, func() {})
	all.endAll()
	fresh := all.subscribe(scope{prefix: "/"}, func() {})
	all.publish(&change{key: "/a", revision: 9})
	all.bookmark(9, ended.bookmarkTurn)
	all.bookmark(9, fresh.bookmarkTurn)
	if queue, _ := all.take(ended); len(queue) > 0 {
		t.Errorf("it got %d changes", len(queue))
	}
	all.unsubscribe(ended)
	all.publish(&change{key: "/a", revision: 10})
	if queue, _ := all.take(fresh); len(queue) != 3 {
		t.Errorf("a later watch got %d changes, want 3", len(queue))
	}
}

func TestTheIndexAgreesWithTheHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		x := &index{values: map[string]string{}, buckets: map[string]*bucket{}}
		values, changed, names := map[string]string{}, map[string]int64{}, []string{"", "a", "b", "c"}
		for revision := range rapid.Int64Range(1, 40).Draw(t, "writes") {
			key, value := rapid.SampledFrom([]string{"1", "2", "3"}).Draw(t, "key"), rapid.SampledFrom(names).Draw(t, "value")
			if before := x.move(key, value, revision); before != values[key] {
				t.Fatalf("%s had %q, not %q", key, values[key], before)
			}
			changed[values[key]], changed[value], values[key] = revision, revision, value
			for _, name := range names[1:] {
				want := sets.KeySet(values)
				maps.DeleteFunc(want, func(key string, _ sets.Empty) bool { return values[key] != name })
				if b := x.buckets[name]; (b == nil) != (len(want) == 0) || (b != nil && !b.keys.Equal(want)) || x.lastChange(name) < changed[name] {
					t.Fatalf("%s has %v and changed at %d, but the index says %v and %d", name, want, changed[name], b, x.lastChange(name))
				}
			}
		}
	})
}
