package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage"
	etcdfeature "k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/klog/v2"
)

const (
	// bookmarkPeriod keeps the version from which a quiet watch would resume well within historyWindow.
	bookmarkPeriod = time.Minute
	// bookmarkTurns shares the watches out over that period, so that no change waits behind a write to every one.
	bookmarkTurns = 12
	feedRetry     = 250 * time.Millisecond
	// progressPoll is how often one who waits for a revision asks etcd whether there is more to come.
	progressPoll = 20 * time.Millisecond
)

// A feed is the one watch that a server keeps on etcd. It hands each change to the topics that it belongs to.
//
// The library offers two things instead. A watch on etcd for each client takes six goroutines, and decodes every
// change for itself. A watch cache wakes each second, and holds every object with 75 seconds of its past.
// A feed holds no object: etcd is a function call away, and has both already.
type feed struct {
	client *clientv3.Client
	// trustsProgress reports whether etcd may be asked how far a watch has got.
	trustsProgress func() bool
	// started is closed once there is a revision.
	started chan struct{}

	// mu guards the rest, and all that changes in topics and subscriptions.
	mu sync.Mutex
	// revision is the last that has been handed on.
	revision int64
	// advanced is closed and replaced when that changes.
	advanced chan struct{}
	stopped  bool
	// subscribed counts all subscriptions so far.
	subscribed uint
	// topics has several for a prefix where a custom resource has several versions.
	topics map[string][]*topic
}

func newFeed(client *clientv3.Client) *feed {
	return &feed{client: client, trustsProgress: checkProgress(client), started: make(chan struct{}), advanced: make(chan struct{}), topics: map[string][]*topic{}}
}

// checkProgress asks an external etcd for its version, in the background. Before 3.4.31 and 3.5.13 it reports
// progress ahead of the events, which would be lost, or never.
func checkProgress(client *clientv3.Client) (trusted func() bool) {
	if len(client.Endpoints()) == 0 {
		return func() bool { return true }
	}
	etcdfeature.DefaultFeatureSupportChecker.CheckClient(client.Ctx(), client, storage.RequestWatchProgress)
	return func() bool { return etcdfeature.DefaultFeatureSupportChecker.Supports(storage.RequestWatchProgress) }
}

// onStream gives a watch a stream of its own. etcd reports progress only for whole streams, and only
// while none of their watches is behind.
func onStream(ctx context.Context, name string) context.Context {
	return clientv3.WithRequireLeader(metadata.AppendToOutgoingContext(ctx, "stream", name))
}

// hangUp makes sure that a stream closes. etcd's client closes one when its last watch ends, and so never one that it
// opened for a request of progress, or for a watch that was cancelled before it began. If etcd is away, this waits for it.
func (f *feed) hangUp(stream context.Context) {
	go func() {
		ctx, cancel := context.WithCancel(context.WithoutCancel(stream))
		defer cancel()
		f.client.Watch(ctx, builtInRoot)
	}()
}

func (f *feed) run(ctx context.Context) {
	markStarted, lost := sync.OnceFunc(func() { close(f.started) }), true
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var err error
		if lost {
			err = f.restart(ctx)
		}
		if err == nil {
			markStarted()
			err = f.follow(ctx)
			lost = errors.Is(err, rpctypes.ErrCompacted)
		}
		klog.FromContext(ctx).V(1).Info("The watch on the store ended", "reason", err)
	}, feedRetry)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stopped = true
}

// restart skips to the present. Watches that were open end, and their clients learn on resuming what they missed.
func (f *feed) restart(ctx context.Context) error {
	now, err := currentRevision(ctx, f.client)
	if err != nil {
		return err
	}
	indexes := map[*topic]*index{}
	f.mu.Lock()
	f.eachTopic(func(t *topic) { indexes[t] = nil })
	f.mu.Unlock()
	for t := range indexes {
		if indexes[t], err = t.readIndex(ctx, now); err != nil {
			return err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.moveTo(now)
	f.eachTopic(func(t *topic) {
		t.endAll()
		t.changed, t.index = now, indexes[t]
	})
	return nil
}

func (f *feed) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(onStream(ctx, "feed"))
	defer cancel()
	// Only this goroutine writes the revision.
	responses := f.client.Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithPrevKV(), clientv3.WithRev(f.revision+1))
	bookmarks := time.NewTicker(bookmarkPeriod / bookmarkTurns)
	defer bookmarks.Stop()
	for turn := uint(0); ; {
		select {
		case response, open := <-responses:
			if !open || response.Err() != nil {
				return cmp.Or(response.Err(), ctx.Err())
			}
			f.handOn(&response)
		case <-bookmarks.C:
			f.bookmark(turn)
			if turn = (turn + 1) % bookmarkTurns; turn != 0 || !f.trustsProgress() {
				continue
			}
			// Others may write to an external etcd, and compact it.
			if err := f.client.RequestProgress(ctx); err != nil {
				return err
			}
		}
	}
}

func (f *feed) bookmark(turn uint) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.eachTopic(func(t *topic) { t.bookmark(f.revision, turn) })
}

func (f *feed) handOn(response *clientv3.WatchResponse) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, event := range response.Events {
		for _, t := range f.topics[prefixOf(string(event.Kv.Key))] {
			t.publish(t.newChange(event))
		}
	}
	if revision := reached(response); revision > f.revision {
		f.moveTo(revision)
	}
}

// moveTo is called with the lock.
func (f *feed) moveTo(revision int64) {
	close(f.advanced)
	f.revision, f.advanced = revision, make(chan struct{})
}

// reached returns the revision up to which a watch has told all. etcd never splits a revision between responses.
func reached(response *clientv3.WatchResponse) int64 {
	if n := len(response.Events); n > 0 {
		return response.Events[n-1].Kv.ModRevision
	}
	return response.Header.GetRevision()
}

// prefixOf returns the /ROOT/GROUP/RESOURCE/ of a key.
func prefixOf(key string) string {
	parts := strings.SplitN(key, "/", 5)
	return key[:len(key)-len(parts[len(parts)-1])]
}

// await waits until the feed has handed on a revision, and reports false if it may never do so.
func (f *feed) await(ctx context.Context, revision int64) (done bool, _ error) {
	select {
	case <-f.started:
	case <-ctx.Done():
		return false, ctx.Err()
	}
	for due := time.Now(); ; {
		f.mu.Lock()
		handedOn, stopped, advanced := f.revision, f.stopped, f.advanced
		f.mu.Unlock()
		if done = handedOn >= revision; done || stopped || !f.trustsProgress() {
			return done, nil
		}
		if time.Until(due) <= 0 {
			// The revision may be of a write that is none of ours.
			if err := f.client.RequestProgress(onStream(ctx, "feed")); err != nil {
				return false, err
			}
			due = time.Now().Add(progressPoll)
		}
		select {
		case <-advanced:
		case <-time.After(time.Until(due)):
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
}

func (f *feed) add(t *topic) {
	f.mu.Lock()
	defer f.mu.Unlock()
	t.changed = f.revision
	f.topics[t.prefix] = append(f.topics[t.prefix], t)
}

// remove ends the topic's watches too.
func (f *feed) remove(t *topic) {
	f.mu.Lock()
	defer f.mu.Unlock()
	t.removed = true
	t.endAll()
	if f.topics[t.prefix] = slices.DeleteFunc(f.topics[t.prefix], func(other *topic) bool { return other == t }); len(f.topics[t.prefix]) == 0 {
		delete(f.topics, t.prefix)
	}
}

func (f *feed) eachTopic(visit func(*topic)) {
	for _, topics := range f.topics {
		for _, t := range topics {
			visit(t)
		}
	}
}

func currentRevision(ctx context.Context, kv clientv3.KV) (int64, error) {
	response, err := kv.Get(ctx, builtInRoot, clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return response.Header.Revision, nil
}
