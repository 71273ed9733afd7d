package store

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// slowWatcherLimit is how long a client may leave an event unread. etcd's client queues without bound
// for a reader that has stalled, so its watch is ended; it resumes from the last version that it saw.
const slowWatcherLimit = 10 * time.Second

// relay passes on the events of a watch on etcd, and calls done when it ends.
func relay(ctx context.Context, source watch.Interface, done func()) watch.Interface {
	events := make(chan watch.Event, 16)
	out := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		defer done()
		defer source.Stop()
		stalled := time.NewTimer(slowWatcherLimit)
		for {
			stalled.Stop()
			var event watch.Event
			select {
			case next, open := <-source.ResultChan():
				if !open {
					return
				}
				event = withoutEtcdText(next)
			case <-out.StopChan():
				return
			}
			stalled.Reset(slowWatcherLimit)
			select {
			case events <- event:
			case <-stalled.C:
				return
			case <-out.StopChan():
				return
			case <-ctx.Done():
				return
			}
		}
	}()
	return out
}

// withoutEtcdText replaces the error event for an unexpected failure, which quotes etcd.
func withoutEtcdText(event watch.Event) watch.Event {
	if status, ok := event.Object.(*metav1.Status); ok && event.Type == watch.Error && status.Reason == metav1.StatusReasonInternalError {
		event.Object = &apierrors.NewTooManyRequests("the store could not continue this watch; start it again", 1).ErrStatus
	}
	return event
}
