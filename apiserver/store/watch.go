package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"iter"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
)

const (
	// slowWatcherLimit is how long a client may leave an event unread before its watch is ended.
	slowWatcherLimit = 10 * time.Second
	// maxIndexedReplay is how many revisions a watch by the indexed field may be behind. A replay cannot use the
	// index, and listing again can, which matters when every node comes back at once.
	maxIndexedReplay = 1000
	// Every node watches Services, and one write to each for each change could take all the CPU. So a change owes a pause: nodePause
	// for each other node that watches the whole resource. That allows each resource 5,000 such writes a second.
	nodePause = 200 * time.Microsecond
	// nodeCredit pauses may be owed before any is taken, which covers replacing a pod. No batch owes more, however large.
	// A stream that is too quick to be sent singly thus goes in batches that are this many pauses apart.
	nodeCredit = 5
)

// A watcher serves one watch: first the past that the client lacks, from etcd, and then its subscription.
type watcher struct {
	topic     *topic
	sub       *subscription
	selection storage.SelectionPredicate
	// from is the revision up to which the client has all before the subscription begins to count.
	from   int64
	events chan watch.Event
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.events }
func (w *watcher) Stop()                          { w.sub.end() }

func (t *topic) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	from, err := t.Versioner().ParseResourceVersion(opts.ResourceVersion)
	if err != nil || int64(from) < 0 {
		return nil, apierrors.NewBadRequest("invalid resource version: " + opts.ResourceVersion)
	}
	s, err := t.scopeOf(key, opts)
	if err != nil {
		return nil, err
	}
	if _, err := t.feed.await(ctx, 0); err != nil {
		return nil, err
	}
	if client, known := request.UserFrom(ctx); known && s.route == (route{}) {
		_, s.fleet = cluster.NodeOf(client)
	}
	ctx, end := context.WithCancel(ctx)
	w := &watcher{topic: t, sub: t.subscribe(s, end), selection: opts.Predicate, from: int64(from), events: make(chan watch.Event, 32)}

	// What "now" means is settled before the client hears that its watch is open.
	begin := w.replay
	if ptr.Deref(opts.SendInitialEvents, from == 0) {
		var objects iter.Seq2[runtime.Object, error]
		objects, w.from, err = t.present(ctx, s, w.from, w.selection)
		begin = func(ctx context.Context) error { return w.sendAll(ctx, objects, opts.SendInitialEvents != nil) }
	} else if from == 0 {
		w.from, err = currentRevision(ctx, t.feed.client)
	}
	if err != nil {
		t.unsubscribe(w.sub)
		end()
		return nil, err
	}
	go func() {
		defer close(w.events)
		defer end()
		defer t.unsubscribe(w.sub)
		err := begin(ctx)
		flowcontrol.WatchInitialized(ctx)
		if err == nil {
			err = w.follow(ctx)
		}
		if ctx.Err() == nil {
			_ = w.send(ctx, errorEvent(ctx, err)) // The watch is over either way.
		}
	}()
	return w, nil
}

// sendAll sends what exists as if it had just been added.
func (w *watcher) sendAll(ctx context.Context, objects iter.Seq2[runtime.Object, error], markEnd bool) error {
	for obj, err := range objects {
		if err == nil {
			err = w.send(ctx, watch.Event{Type: watch.Added, Object: obj})
		}
		if err != nil {
			return err
		}
	}
	if !markEnd {
		return nil
	}
	return w.sendBookmark(ctx, w.from, true)
}

// replay sends the changes between the client's revision and the subscription's.
func (w *watcher) replay(ctx context.Context) error {
	switch {
	case w.from >= w.sub.quietSince:
		return nil
	case w.sub.value != "" && w.sub.since-w.from > maxIndexedReplay:
		return rpctypes.ErrCompacted
	}
	ctx, cancel := context.WithCancel(onStream(ctx, rand.Text()))
	defer w.topic.feed.hangUp(ctx)
	defer cancel()
	client, poll := w.topic.feed.client, time.NewTicker(progressPoll)
	defer poll.Stop()
	if !w.topic.feed.trustsProgress() {
		// The replay then lasts until the first change that the subscription has too, and must not keep its seat so long.
		poll.Stop()
		flowcontrol.WatchInitialized(ctx)
	}
	first, last := w.sub.span()
	responses := client.Watch(ctx, first, last, clientv3.WithPrevKV(), clientv3.WithRev(w.from+1))
	for w.from < w.sub.quietSince {
		select {
		case response, open := <-responses:
			if !open || response.Err() != nil {
				return cmp.Or(response.Err(), ctx.Err(), context.Canceled)
			}
			for _, event := range response.Events {
				if err := w.sendChange(ctx, w.topic.newChange(event)); err != nil {
					return err
				}
			}
			w.from = max(w.from, reached(&response))
		case <-poll.C:
			if err := client.RequestProgress(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// follow sends what the subscription brings, until that fails or the context ends.
func (w *watcher) follow(ctx context.Context) error {
	pauses := rate.NewLimiter(rate.Inf, nodeCredit)
	for told := w.from; ; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.sub.wake:
		}
		changes, crowd := w.topic.take(w.sub)
		owed := 0
		for _, c := range changes {
			var err error
			switch {
			case c.revision <= w.from:
			case !c.isBookmark():
				owed, err = min(owed+1, nodeCredit), w.sendChange(ctx, c)
			case c.revision > told:
				told, err = c.revision, w.sendBookmark(ctx, c.revision, false)
			}
			if err != nil {
				return err
			}
		}
		if w.sub.fleet && owed > 0 {
			pauses.SetLimit(rate.Every(time.Duration(crowd-1) * nodePause))
			time.Sleep(pauses.ReserveN(time.Now(), owed).Delay())
		}
	}
}

func (w *watcher) sendChange(ctx context.Context, c *change) error {
	event, err := c.eventFor(w.selection)
	if event.Type == "" {
		return err
	}
	return w.send(ctx, event)
}

func (w *watcher) sendBookmark(ctx context.Context, revision int64, endsInitialEvents bool) error {
	if !w.selection.AllowWatchBookmarks {
		return nil
	}
	mark := w.topic.newObject()
	err := w.topic.Versioner().UpdateObject(mark, uint64(revision))
	if endsInitialEvents {
		err = errors.Join(err, storage.AnnotateInitialEventsEndBookmark(mark))
	}
	if err != nil {
		return err
	}
	return w.send(ctx, watch.Event{Type: watch.Bookmark, Object: mark})
}

func (w *watcher) send(ctx context.Context, event watch.Event) error {
	if w.sub.fleet {
		event.Object = withoutManagedFields(event.Object)
	}
	select {
	case w.events <- event:
		return nil
	default:
	}
	stalled := time.AfterFunc(slowWatcherLimit, w.Stop)
	defer stalled.Stop()
	select {
	case w.events <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// errorEvent tells a client to list again, to resume, or what cannot be read. It never quotes etcd.
func errorEvent(ctx context.Context, err error) watch.Event {
	status := apierrors.NewResourceExpired("the resource version is too old")
	if !errors.Is(err, rpctypes.ErrCompacted) {
		klog.FromContext(ctx).Error(err, "A watch failed")
		if !errors.As(err, &status) {
			status = apierrors.NewTooManyRequests("the store could not continue this watch; start it again", 1)
		}
	}
	return watch.Event{Type: watch.Error, Object: &status.ErrStatus}
}
