package control

import (
	"context"
	"errors"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// MaxNamePrefix is how much of a generateName is kept.
	MaxNamePrefix = 58
	suffixLength  = 5
	// parallelWrites bounds the requests that one pass has in flight.
	parallelWrites = 16
)

// Create creates an object and returns once the cache shows it.
func (m *Manager) Create(ctx context.Context, obj client.Object) error {
	if prefix := obj.GetGenerateName(); obj.GetName() == "" {
		// With a name of our own choosing, we can ask what became of a request whose reply was lost.
		obj.SetName(prefix[:min(len(prefix), MaxNamePrefix)] + rand.String(suffixLength))
	}
	return m.settle(ctx, obj, m.Live.Create(ctx, obj))
}

// Update replaces an object, unless it changed since it was read, and returns once the cache shows that.
func (m *Manager) Update(ctx context.Context, obj client.Object) error {
	return m.settle(ctx, obj, m.Live.Update(ctx, obj))
}

// Change edits a copy of a cached object and, if that made a difference, updates it.
func (m *Manager) Change[T Object](ctx context.Context, obj T, edit func(T)) error {
	if edited, differs := editCopy(obj, edit); differs {
		return m.Update(ctx, edited)
	}
	return nil
}

// ChangeStatus is Change for the status subresource.
func (m *Manager) ChangeStatus[T Object](ctx context.Context, obj T, edit func(T)) error {
	if edited, differs := editCopy(obj, edit); differs {
		return m.settle(ctx, edited, m.Live.Status().Update(ctx, edited))
	}
	return nil
}

func editCopy[T Object](obj T, edit func(T)) (T, bool) {
	edited := obj.DeepCopyObject().(T)
	edit(edited)
	return edited, !equality.Semantic.DeepEqual(obj, edited)
}

// Delete deletes a cached object, and no successor of the same name. It returns once the cache shows the
// object as terminating or gone. Dependents are collected in the background.
func (m *Manager) Delete(ctx context.Context, obj client.Object, opts ...client.DeleteOption) error {
	defaults := []client.DeleteOption{client.Preconditions{UID: new(obj.GetUID())}, client.PropagationPolicy(metav1.DeletePropagationBackground)}
	if err := m.Live.Delete(ctx, obj, append(defaults, opts...)...); client.IgnoreNotFound(err) != nil {
		return m.settle(ctx, obj, err)
	}
	w := m.watchedFor(obj)
	if w == nil {
		return nil
	}
	return w.await(ctx, obj.GetName(), func() bool {
		now := w.get(obj.GetNamespace(), obj.GetName())
		return now == nil || now.GetUID() != obj.GetUID() || now.GetDeletionTimestamp() != nil
	})
}

// Unchanged makes a deletion fail if the object is no longer as it was seen.
func Unchanged(obj client.Object) client.DeleteOption {
	return client.Preconditions{UID: new(obj.GetUID()), ResourceVersion: new(obj.GetResourceVersion())}
}

// Bind assigns a pod to a node and returns once the cache shows that.
func (m *Manager) Bind(ctx context.Context, pod *corev1.Pod, node string) error {
	binding := &corev1.Binding{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
		Target: corev1.ObjectReference{Kind: "Node", Name: node},
	}
	if err := m.Live.SubResource("binding").Create(ctx, pod, binding); err != nil {
		return m.settle(ctx, pod, err)
	}
	pods := Store[*corev1.Pod]{m.watchedFor(pod)}
	return pods.await(ctx, pod.Name, func() bool {
		now := pods.Get(pod.Namespace, pod.Name)
		return now == nil || now.UID != pod.UID || now.Spec.NodeName != ""
	})
}

// settle waits for the cache to show a write, and passes its error on. A write that failed without a
// clear refusal may still have happened, so then it waits for whatever the server now has.
func (m *Manager) settle(ctx context.Context, obj client.Object, err error) error {
	w, version := m.watchedFor(obj), obj.GetResourceVersion()
	if w == nil || wasRefused(err) {
		return err
	}
	if err != nil {
		stored := metadataOf(w.kind)
		if wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
			err := m.Live.Get(ctx, KeyOf(obj), stored)
			return err == nil || wasRefused(err), nil
		}) != nil || stored.ResourceVersion == "" {
			return err
		}
		version = stored.ResourceVersion
	}
	return errors.Join(err, w.await(ctx, obj.GetName(), func() bool {
		order, err := resourceversion.CompareResourceVersion(w.informer.GetIndexer().LastStoreSyncResourceVersion(), version)
		return err == nil && order >= 0
	}))
}

func wasRefused(err error) bool {
	var status apierrors.APIStatus
	return errors.As(err, &status) && status.Status().Code < http.StatusInternalServerError
}

func (m *Manager) watchedFor(obj client.Object) *watched {
	kind, _ := m.Live.GroupVersionKindFor(obj) // The write has already failed on a kind that is unknown.
	if w := m.lookup(kind.GroupKind()); w != nil && w.declared {
		return w
	}
	return nil
}

// Each acts on all items, several at a time, and returns the first error.
func Each[T any](items []T, act func(T) error) error {
	if len(items) == 1 {
		return act(items[0])
	}
	var group errgroup.Group
	group.SetLimit(parallelWrites)
	for _, item := range items {
		group.Go(func() error { return act(item) })
	}
	return group.Wait()
}

// SlowStart is Each in growing batches. It stops at a batch that fails, so that a template which will
// always be refused costs one request and not hundreds.
func SlowStart[T any](items []T, act func(T) error) error {
	for size := 1; len(items) > 0; size *= 4 {
		batch := items[:min(size, len(items))]
		if err := Each(batch, act); err != nil {
			return err
		}
		items = items[len(batch):]
	}
	return nil
}
