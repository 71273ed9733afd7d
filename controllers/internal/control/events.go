package control

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"
)

// maxQueuedEvents may wait to be written. Beyond that, the library drops new ones.
const maxQueuedEvents = 20_000

// An eventQueue is a sink that makes a burst of Events late. The library alone would lose all but a thousand,
// since sixteen pods are bound for each Event that it writes.
type eventQueue struct {
	client corev1client.EventsGetter
	writes chan *eventWrite
	done   <-chan struct{}
}

// An eventWrite has a patch if it repeats an Event.
type eventWrite struct {
	event *corev1.Event
	patch []byte
}

// startEventQueue writes Events, in order, until ctx ends.
func startEventQueue(ctx context.Context, client corev1client.EventsGetter) *eventQueue {
	q := &eventQueue{client: client, writes: make(chan *eventWrite, maxQueuedEvents), done: ctx.Done()}
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case w := <-q.writes:
				if err := q.write(ctx, w); err != nil && ctx.Err() == nil {
					klog.FromContext(ctx).Error(err, "Cannot record an Event", "reason", w.event.Reason, "event", klog.KObj(w.event))
				}
			}
		}
	}()
	return q
}

func (q *eventQueue) Create(event *corev1.Event) (*corev1.Event, error) { return q.Patch(event, nil) }
func (q *eventQueue) Update(event *corev1.Event) (*corev1.Event, error) { return q.Patch(event, nil) }

func (q *eventQueue) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	select {
	case q.writes <- &eventWrite{event.DeepCopy(), patch}:
	case <-q.done:
	}
	return event, nil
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
	if apierrors.IsNotFound(err) || apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		return nil // Its namespace has gone in the meantime.
	}
	return err
}
