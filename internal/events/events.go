// Package events records Events, for the controllers and the agent alike.
package events

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/internal/transient"
)

const (
	// remembered is how many Events are kept so that a repeat raises a count.
	remembered = 1024
	// All are forgotten after a lull, which is longer than the longest wait between a container's restarts.
	lull = 6 * time.Minute
	// maxQueued may wait to be written. Beyond that, new ones are dropped.
	maxQueued = 20_000
)

// A Queue makes a burst of Events late. The library's own writer would lose what is more than
// a thousand behind, and pods are bound faster than their Events are written.
type Queue struct {
	client      corev1client.EventsGetter
	broadcaster record.EventBroadcaster
	// writes have a patch if they repeat an Event.
	writes chan *record.EventCorrelateResult
}

// NewQueue returns a queue that takes Events until ctx or Run ends.
func NewQueue(ctx context.Context, client corev1client.EventsGetter) *Queue {
	q := &Queue{client: client, broadcaster: record.NewBroadcaster(record.WithContext(ctx)), writes: make(chan *record.EventCorrelateResult, maxQueued)}
	correlator := transient.Func(lull, func() *record.EventCorrelator {
		return record.NewEventCorrelatorWithOptions(record.CorrelatorOptions{LRUCacheSize: remembered})
	})
	q.broadcaster.StartEventWatcher(func(event *corev1.Event) {
		// After an error there is no patch, and the Event is written whole.
		if write, _ := correlator().EventCorrelate(event); !write.Skip {
			select {
			case q.writes <- write:
			default:
			}
		}
	})
	return q
}

// Recorder returns a source of Events.
func (q *Queue) Recorder(source corev1.EventSource) record.EventRecorder {
	return q.broadcaster.NewRecorder(scheme.Scheme, source)
}
