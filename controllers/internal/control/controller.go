package control

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	// Workers suits a controller whose objects are independent of each other.
	Workers = 4

	firstRetry = 5 * time.Millisecond
	lastRetry  = time.Minute
)

// A Key names an object.
type Key = types.NamespacedName

// KeyOf returns the key of an object.
func KeyOf(obj metav1.Object) Key { return Key{Namespace: obj.GetNamespace(), Name: obj.GetName()} }

// A Controller calls its reconciler for each key that is enqueued, never twice at once for one key.
type Controller[K comparable] struct {
	queue workqueue.TypedRateLimitingInterface[K]
}

// Enqueue asks for a pass over a key.
func (c *Controller[K]) Enqueue(key K) { c.queue.Add(key) }

// EnqueueAfter asks for a pass a little later, so that one serves a burst of changes.
func (c *Controller[K]) EnqueueAfter(key K, delay time.Duration) { c.queue.AddAfter(key, delay) }

// New adds a controller. Its reconciler returns when to look again at the latest, or zero to wait for a change. That
// time holds after an error too, if it comes before the retry.
func New[K comparable](m *Manager, name string, workers int, pass func(context.Context, K) (time.Duration, error)) *Controller[K] {
	backoff := func() workqueue.TypedRateLimiter[K] {
		return workqueue.NewTypedItemExponentialFailureRateLimiter[K](firstRetry, lastRetry)
	}
	// A queue without a name keeps no metrics, and so has no ticker for them.
	c := &Controller[K]{workqueue.NewTypedRateLimitingQueueWithConfig(backoff(), workqueue.TypedRateLimitingQueueConfig[K]{Clock: sleepyClock{}})}
	context.AfterFunc(m.setup, c.queue.ShutDown)
	retries, log := backoff(), m.log.WithValues("controller", name)
	// reported holds the error last logged for each key that is failing, so that a lasting fault takes one line.
	var reported sync.Map
	runner, err := controller.NewTypedUnmanaged(name, controller.TypedOptions[K]{
		SkipNameValidation:      new(true),
		MaxConcurrentReconciles: workers,
		NewQueue:                func(string, workqueue.TypedRateLimiter[K]) workqueue.TypedRateLimitingInterface[K] { return c.queue },
		LogConstructor:          func(*K) logr.Logger { return log.V(1) },
		Reconciler: reconcile.TypedFunc[K](func(ctx context.Context, key K) (reconcile.Result, error) {
			recheckIn, err := pass(ctx, key)
			if err == nil || ctx.Err() != nil {
				retries.Forget(key)
				reported.Delete(key)
				return reconcile.Result{RequeueAfter: bounded(recheckIn)}, nil
			}
			if last, _ := reported.Load(key); isRoutine(err) || last == err.Error() {
				log.V(1).Info("Will try again", "key", key, "reason", err)
			} else {
				reported.Store(key, err.Error())
				log.Error(err, "Cannot reconcile; retrying", "key", key)
			}
			return reconcile.Result{RequeueAfter: Sooner(recheckIn, retries.When(key))}, nil
		}),
	})
	if m.Check("adding the controller "+name, err); err == nil {
		m.Go(runner.Start)
	}
	return c
}

// For adds a controller that passes over each object of a store when it changes.
func For[T Object](m *Manager, name string, store Store[T], pass func(context.Context, T) (time.Duration, error)) *Controller[Key] {
	var none T
	c := New(m, name, Workers, func(ctx context.Context, key Key) (time.Duration, error) {
		if obj := store.Get(key.Namespace, key.Name); obj != none {
			return pass(ctx, obj)
		}
		return 0, nil
	})
	store.OnChange(func(_, now T) {
		if now != none {
			c.Enqueue(KeyOf(now))
		}
	})
	return c
}

// EnqueueAll asks for a pass over each of some objects.
func EnqueueAll[T Object](c *Controller[Key], objects []T) {
	for _, obj := range objects {
		c.Enqueue(KeyOf(obj))
	}
}

// bounded cuts a long wait to about an hour. The queue keeps a key until it is due, even if its object is long gone.
func bounded(recheckIn time.Duration) time.Duration {
	return min(recheckIn, Spread(45*time.Minute))
}

// Spread lengthens a wait by up to a half, so that the rechecks which a new leader starts together drift apart.
func Spread(recheckIn time.Duration) time.Duration { return wait.Jitter(recheckIn, 0.5) }

// isRoutine reports whether an error is a lost race, or a refusal that the object's Events show.
func isRoutine(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) ||
		apierrors.IsForbidden(err) || apierrors.IsInvalid(err)
}

// Sooner returns the shorter of two waits, where one that is not positive means never.
func Sooner(a, b time.Duration) time.Duration {
	if a <= 0 || (b > 0 && b < a) {
		return max(b, 0)
	}
	return a
}

// sleepyClock slows the ticker with which a delaying queue double-checks its timers every ten seconds.
type sleepyClock struct{ clock.RealClock }

func (c sleepyClock) NewTicker(time.Duration) clock.Ticker { return c.RealClock.NewTicker(time.Hour) }
