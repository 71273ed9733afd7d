package events

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
)

// patience is how an Event is offered to a server that does not answer, for about two minutes.
var patience = wait.Backoff{Duration: 8 * time.Second, Jitter: 0.5, Steps: 12}

// Run writes Events, in order, until ctx ends. A fault that lasts takes one line in the log.
func (q *Queue) Run(ctx context.Context) {
	defer q.broadcaster.Shutdown()
	// missed holds when a namespace was found to be gone. The server takes 50 ms to say so each time.
	missed, failing := map[string]time.Time{}, false
	for {
		if len(q.writes) == 0 {
			clear(missed)
		}
		var w *record.EventCorrelateResult
		select {
		case <-ctx.Done():
			return
		case w = <-q.writes:
		}
		if w.Event.LastTimestamp.Time.Before(missed[w.Event.Namespace]) {
			continue
		}
		switch err := q.deliver(ctx, w); {
		case err == nil:
			failing = false
		case apierrors.IsNotFound(err):
			missed[w.Event.Namespace] = time.Now()
		case !failing && !isRoutine(err) && ctx.Err() == nil:
			failing = true
			klog.FromContext(ctx).Error(err, "Cannot record Events")
		}
	}
}

// isRoutine reports whether the answer to an earlier try was lost, or the Event came as its namespace or its leader went.
func isRoutine(err error) bool {
	return apierrors.IsAlreadyExists(err) || apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) ||
		apierrors.HasStatusCause(err, cluster.TermEndedCause)
}

// deliver writes until the server gives an answer of any kind.
func (q *Queue) deliver(ctx context.Context, w *record.EventCorrelateResult) (err error) {
	_ = wait.ExponentialBackoffWithContext(ctx, patience, func(ctx context.Context) (bool, error) {
		err = q.write(ctx, w)
		_, refused := errors.AsType[*apierrors.StatusError](err)
		return err == nil || refused, nil
	})
	return err
}

func (q *Queue) write(ctx context.Context, w *record.EventCorrelateResult) error {
	events := q.client.Events(w.Event.Namespace)
	if w.Patch != nil {
		// The first may have expired.
		if _, err := events.Patch(ctx, w.Event.Name, types.StrategicMergePatchType, w.Patch, metav1.PatchOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	_, err := events.Create(ctx, w.Event, metav1.CreateOptions{})
	return err
}
