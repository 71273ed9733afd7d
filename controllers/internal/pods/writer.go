package pods

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

// Burst bounds the pods that one pass creates or deletes, so that it reports and looks again in good time.
const Burst = 500

// A Writer creates and deletes pods for their owner, and tells of it in the owner's Events.
type Writer struct {
	Manager *control.Manager
	Events  record.EventRecorder
}

// Create creates pods, and stops early if they are refused.
func (w Writer) Create(ctx context.Context, owner client.Object, pods []*corev1.Pod) error {
	return control.SlowStart(pods, func(pod *corev1.Pod) error {
		err := w.Manager.Create(ctx, pod)
		switch {
		case err == nil:
			w.Events.Eventf(owner, corev1.EventTypeNormal, "SuccessfulCreate", "Created pod: %s", pod.Name)
		case ctx.Err() == nil && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
			w.Events.Eventf(owner, corev1.EventTypeWarning, "FailedCreate", "Error creating: %v", err)
		}
		return err
	})
}

// Delete deletes pods gracefully.
func (w Writer) Delete(ctx context.Context, owner client.Object, pods []*corev1.Pod) error {
	return control.Each(pods, func(pod *corev1.Pod) error {
		if err := w.Manager.Delete(ctx, pod); err != nil {
			w.Events.Eventf(owner, corev1.EventTypeWarning, "FailedDelete", "Error deleting: %v", err)
			return fmt.Errorf("deleting pod %s: %w", pod.Name, err)
		}
		w.Events.Eventf(owner, corev1.EventTypeNormal, "SuccessfulDelete", "Deleted pod: %s", pod.Name)
		return nil
	})
}

// Disrupt deletes a pod through no fault of its own, and first says so for the sake of failure policies.
func Disrupt(ctx context.Context, m *control.Manager, pod *corev1.Pod, reason, message string) error {
	if err := m.ChangeStatus(ctx, pod, func(pod *corev1.Pod) {
		SetCondition(pod, corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reason, Message: message}, m.Clock.Now())
	}); err != nil {
		return client.IgnoreNotFound(err)
	}
	return m.Delete(ctx, pod)
}
