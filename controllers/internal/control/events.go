package control

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"
)

// maxQueuedEvents may wait to be written. Beyond that, the library drops new ones.
const maxQueuedEvents = 20_000

// An eventQueue is a sink that makes a burst of Events late. The library alone would lose what is
// more than a thousand behind, and pods are bound faster than their Events are written.
type eventQueue struct {
	client corev1client.EventsGetter
	writes chan *eventWrite
	closed chan struct{}
}

// An eventWrite has a patch if it repeats an Event.
type eventWrite struct {
	event *corev1.Event
	patch []byte
}

func newEventQueue(client corev1client.EventsGetter) *eventQueue {
	return &eventQueue{client: client, writes: make(chan *eventWrite, maxQueuedEvents), closed: make(chan struct{})}
}

func (q *eventQueue) Create(event *corev1.Event) (*corev1.Event, error) { return q.Patch(event, nil) }
func (q *eventQueue) Update(event *corev1.Event) (*corev1.Event, error) { return q.Patch(event, nil) }

func (q *eventQueue) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	select {
	case q.writes <- &eventWrite{event.DeepCopy(), patch}:
	case <-q.closed:
	}
	return event, nil
}

// run writes Events, in order, until ctx ends. A fault that lasts takes one line in the log.
func (q *eventQueue) run(ctx context.Context) {
	defer close(q.closed)
	// missed holds when a namespace was found to be gone. The server takes 50 ms to say so each time.
	missed, failing := map[string]time.Time{}, false
	for {
		var w *eventWrite
		select {
		case <-ctx.Done():
			return
		case w = <-q.writes:
		}
		if w.event.LastTimestamp.Time.Before(missed[w.event.Namespace]) {
			continue
		}
		switch err := q.write(ctx, w); {
		case err == nil:
			failing = false
		case apierrors.IsNotFound(err):
			missed[w.event.Namespace] = time.Now()
		case !failing && !isRoutine(err) && ctx.Err() == nil:
			failing = true
			klog.FromContext(ctx).Error(err, "Cannot record Events")
		}
		if len(q.writes) == 0 {
			clear(missed)
		}
	}
}

func (q *eventQueue) write(ctx context.Context, w *eventWrite) error {
	events := q.client.Events(w.event.Namespace)
	if w.patch != nil {
		// The first may have expired.
		if _, err := events.Patch(ctx, w.event.Name, types.StrategicMergePatchType, w.patch, metav1.PatchOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	_, err := events.Create(ctx, w.event, metav1.CreateOptions{})
	return err
}
