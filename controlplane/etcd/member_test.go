package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testConfig(t *testing.T, quota int64) Config {
	return Config{Dir: t.TempDir(), Name: "test", Quota: quota, Peer: netip.MustParseAddrPort("127.0.0.1:2380")}
}

func TestTheStoreStartsWhileItReplaysALongLog(t *testing.T) {
	t.Parallel()
	config := testConfig(t, 0)
	for start := range 20 {
		store, err := Open(t.Context(), config)
		check(t, err)
		for range 30 {
			_, err = store.Client.Put(t.Context(), "key", "value")
		}
		stored, getErr := store.Client.Get(t.Context(), "key")
		store.Close()
		if err := errors.Join(err, getErr); err != nil || stored.Kvs[0].Version != int64(30*(start+1)) {
			t.Fatalf("start %d: got %v, %v", start, stored, err)
		}
	}
}

func TestALoneMemberReadsEveryAnsweredWriteUntilItCloses(t *testing.T) {
	t.Parallel()
	store, err := Open(t.Context(), testConfig(t, 0))
	check(t, err)
	var clients sync.WaitGroup
	for client := range 8 {
		clients.Go(func() {
			for range 100 {
				key := fmt.Sprint(client)
				put, putErr := store.Client.Put(t.Context(), key, "value")
				got, getErr := store.Client.Get(t.Context(), key)
				if err := errors.Join(putErr, getErr); err != nil || len(got.Kvs) != 1 || got.Kvs[0].ModRevision != put.Header.Revision {
					t.Errorf("after %v, read %v, %v", put, got, err)
					return
				}
			}
		})
	}
	clients.Wait()
	store.Close()
	if got, err := store.Client.Get(t.Context(), "0"); err == nil {
		t.Errorf("a closed store answered %v", got)
	}
}

func TestALoneMemberReadsWhatItsWatchesHaveTold(t *testing.T) {
	t.Parallel()
	store, err := Open(t.Context(), testConfig(t, 0))
	check(t, err)
	defer store.Close()
	// Many watches widen the gap between the first's event and the end of the write.
	changes := store.Client.Watch(t.Context(), "key")
	for range 200 {
		store.Client.Watch(t.Context(), "key")
	}
	for range 300 {
		var writing sync.WaitGroup
		var putErr error
		writing.Go(func() { _, putErr = store.Client.Put(t.Context(), "key", "value") })
		_, err := store.Client.Get(t.Context(), "key", clientv3.WithRev((<-changes).Header.GetRevision()))
		writing.Wait()
		check(t, errors.Join(putErr, err))
	}
}

func TestWatchesSurviveABurstOfCancellations(t *testing.T) {
	t.Parallel()
	store, err := Open(t.Context(), testConfig(t, 0))
	check(t, err)
	defer store.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	survivor := store.Client.Watch(ctx, "key")
	for round := range 20 {
		brief, end := context.WithCancel(ctx)
		for range 100 {
			store.Client.Watch(brief, "key")
		}
		end()
		_, err := store.Client.Put(ctx, "key", "value")
		check(t, err)
		if response := <-survivor; len(response.Events) != 1 {
			t.Fatalf("after round %d the watch delivered %v", round, response)
		}
	}
}

const smallQuota = 8 << 20

var ballast = strings.Repeat("x", 512<<10)

func TestAStoreFullOfHistoryTakesWritesAgain(t *testing.T) {
	t.Parallel()
	store, err := Open(t.Context(), testConfig(t, smallQuota))
	check(t, err)
	defer store.Close()
	for i := 0; err == nil && i < 100; i++ {
		_, err = store.Client.Put(t.Context(), "key", ballast)
		store.server.Backend().ForceCommit()
	}
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("the store did not fill up: %v", err)
	}
	store.Reclaim(t.Context())
	_, err = store.Client.Put(t.Context(), "other", ballast)
	check(t, err)
	kept, err := store.Client.Get(t.Context(), "key")
	if check(t, err); string(kept.Kvs[0].Value) != ballast {
		t.Error("the latest value was not kept")
	}
}

func TestADatabaseShrinksOnlyIfItStaysMostlyEmpty(t *testing.T) {
	t.Parallel()
	store, err := Open(t.Context(), testConfig(t, 8*smallQuota))
	check(t, err)
	defer store.Close()
	database := store.server.Backend()
	for range 2 {
		for i := range 20 {
			_, err = store.Client.Put(t.Context(), fmt.Sprint("key", i), ballast)
			check(t, err)
		}
		database.ForceCommit()
		store.Reclaim(t.Context())
		deleted, err := store.Client.Delete(t.Context(), "key", clientv3.WithPrefix())
		check(t, err)
		_, err = store.Client.Compact(t.Context(), deleted.Header.Revision, clientv3.WithCompactPhysical())
		check(t, err)
		// Pages count as free only in a later batch, and only once the readers of the old ones have closed, which etcd
		// leaves to another goroutine.
		for tries := 0; tries < 1000 && database.SizeInUse() > 1<<20; tries++ {
			_, err = store.Client.Put(t.Context(), "kept", "value")
			check(t, err)
			database.ForceCommit()
		}
		for range sparseChecks - 1 {
			store.Reclaim(t.Context())
		}
		if size := database.Size(); size < 10<<20 {
			t.Fatalf("a database that was lately in use shrank to %d bytes", size)
		}
	}
	if store.Reclaim(t.Context()); database.Size() > 1<<20 {
		t.Errorf("the database still takes %d bytes", database.Size())
	}
}

func TestShrinkingDoesNotWaitAtTheStartOrOnAShortDisk(t *testing.T) {
	const used, plenty, short = 300 << 20, 2 << 30, 1200 << 20
	var m Member
	for i, step := range []struct {
		isSparse bool
		free     uint64
		want     bool
	}{{true, plenty, true}, {false, short, false}, {true, plenty, false}, {true, short, true}} {
		if got := m.shrinkIsDue(step.isSparse, used, step.free); got != step.want {
			t.Errorf("check %d, %+v: got %t", i, step, got)
		}
	}
}
