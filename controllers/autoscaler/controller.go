// Package autoscaler resizes workloads as their HorizontalPodAutoscalers say.
package autoscaler

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/scale"
)

const (
	// period is how often metrics are read. They cannot be watched, but a cluster without autoscalers reads none.
	period = 15 * time.Second
	// drift is the share by which a period may be longer. It parts autoscalers that failed and were retried together.
	drift = 0.1
)

type autoscaler = autoscalingv2.HorizontalPodAutoscaler

type reconciler struct {
	m           *control.Manager
	events      record.EventRecorder
	autoscalers control.Store[*autoscaler]
	selected    func(namespace string, selector labels.Selector) []*corev1.Pod
	// memories maps the key of an autoscaler to its *memory. Only passes touch it, and each asks for a next one.
	memories sync.Map
}

// Add adds the controller.
func Add(m *control.Manager) {
	r := &reconciler{m: m, events: m.Recorder("horizontal-pod-autoscaler"), autoscalers: m.Cache[*autoscaler](), selected: m.Cache[*corev1.Pod]().BySelector()}
	c := control.New(m, "autoscaler", control.Workers, r.reconcile)
	r.autoscalers.OnChange(func(old, now *autoscaler) {
		if now != nil && (old == nil || !equality.Semantic.DeepEqual(old.Spec, now.Spec)) {
			c.Enqueue(control.KeyOf(now))
		}
	})
}

func (r *reconciler) reconcile(ctx context.Context, key control.Key) (time.Duration, error) {
	seen := r.autoscalers.Get(key.Namespace, key.Name)
	if seen == nil || seen.DeletionTimestamp != nil {
		r.memories.Delete(key)
		return 0, nil
	}
	past, recheckIn := r.recall(seen)
	hpa := seen.DeepCopy()
	hpa.Status.ObservedGeneration = new(hpa.Generation)
	bounded, cancel := context.WithTimeout(ctx, period)
	defer cancel()
	r.adjust(bounded, hpa, past)
	return recheckIn, r.m.ChangeStatus(ctx, seen, func(seen *autoscaler) { seen.Status = hpa.Status })
}

// recall returns an autoscaler's memory, never that of an earlier one of the same name, and the time until its next pass.
func (r *reconciler) recall(hpa *autoscaler) (*memory, time.Duration) {
	if past, ok := r.memories.Load(control.KeyOf(hpa)); ok && past.(*memory).owner == hpa.UID {
		return past.(*memory), wait.Jitter(period, drift)
	}
	fresh := &memory{owner: hpa.UID}
	r.memories.Store(control.KeyOf(hpa), fresh)
	// A new leader starts all autoscalers together. This gives each a phase of its own.
	return fresh, wait.Jitter(time.Second, period.Seconds()-1)
}

// adjust resizes the target if need be. What goes wrong is put in the status, and tried again next period.
func (r *reconciler) adjust(ctx context.Context, hpa *autoscaler, past *memory) {
	ref, now := hpa.Spec.ScaleTargetRef, r.m.Clock.Now()
	target := scale.Target{APIVersion: ref.APIVersion, Kind: ref.Kind, Namespace: hpa.Namespace, Name: ref.Name}
	s, err := scale.Get(ctx, r.m, target)
	if err != nil {
		r.fail(hpa, autoscalingv2.AbleToScale, "FailedGetScale", fmt.Errorf("unable to get the target's current scale: %w", err))
		return
	}
	current, least := s.Spec.Replicas, ptr.Deref(hpa.Spec.MinReplicas, 1)
	hpa.Status.CurrentReplicas = current

	want, why := min(max(current, least), hpa.Spec.MaxReplicas), "the current size is outside minReplicas and maxReplicas"
	ability := verdict{true, "SucceededGetScale", "the target's current scale is known"}
	switch {
	case current == 0:
		want = 0
		r.set(hpa, autoscalingv2.ScalingActive, verdict{false, "ScalingDisabled", "scaling is disabled since the replica count of the target is zero"})
	case want == current:
		if proposal, metric, ok := r.propose(ctx, hpa, s.Status.Selector, current); ok {
			var limit verdict
			want, ability, limit = past.decide(&hpa.Spec, current, proposal, now)
			r.set(hpa, autoscalingv2.ScalingLimited, limit)
			if why = metric + " above target"; want < current {
				why = "All metrics below target"
			}
		}
	}
	if hpa.Status.DesiredReplicas = want; want != current {
		if err := scale.Set(ctx, r.m, target, current, want); err != nil {
			r.fail(hpa, autoscalingv2.AbleToScale, "FailedUpdateScale", fmt.Errorf("unable to update the target's scale: %w", err))
			return
		}
		past.changes, hpa.Status.LastScaleTime = append(past.changes, sample{now, want - current}), new(metav1.NewTime(now))
		ability = verdict{true, "SucceededRescale", fmt.Sprintf("the target's scale was updated to %d", want)}
		r.events.Eventf(hpa, corev1.EventTypeNormal, "SuccessfulRescale", "New size: %d; reason: %s", want, why)
	}
	r.set(hpa, autoscalingv2.AbleToScale, ability)
}

// propose returns the largest size that any metric asks for, and that metric. While one cannot be read, the
// others may only grow the target.
func (r *reconciler) propose(ctx context.Context, hpa *autoscaler, podSelector string, current int32) (size int32, metric string, ok bool) {
	selector, err := labels.Parse(podSelector)
	if err != nil || podSelector == "" {
		r.fail(hpa, autoscalingv2.ScalingActive, "InvalidSelector", errors.New("the target's scale has no usable selector"))
		return 0, "", false
	}
	selected := pods.Filter(r.selected(hpa.Namespace, selector), pods.Active)
	g := gauge{
		api: r.m.Kinds.Discovery.RESTClient(), kinds: r.m.Kinds, namespace: hpa.Namespace, selector: podSelector,
		sizer: sizer{pods: selected, current: current, tolerance: toleranceOf(&hpa.Spec), now: r.m.Clock.Now()},
	}
	hpa.Status.CurrentMetrics = make([]autoscalingv2.MetricStatus, len(hpa.Spec.Metrics))
	var failure error
	var reason string
	for i, spec := range hpa.Spec.Metrics {
		reading, err := g.read(ctx, spec)
		if err != nil {
			reason, failure = "FailedGet"+string(spec.Type)+"Metric", fmt.Errorf("unable to read %s: %w", reading.name, err)
			continue
		}
		if hpa.Status.CurrentMetrics[i] = reading.status; metric == "" || reading.size > size {
			size, metric = reading.size, reading.name
		}
	}
	if failure != nil && size <= current {
		r.fail(hpa, autoscalingv2.ScalingActive, reason, failure)
		return 0, "", false
	}
	r.set(hpa, autoscalingv2.ScalingActive, verdict{true, "ValidMetricFound", "a replica count was calculated from " + metric})
	return size, metric, metric != ""
}

// A verdict is a condition without its type and time.
type verdict struct {
	holds           bool
	reason, message string
}

func (r *reconciler) fail(hpa *autoscaler, kind autoscalingv2.HorizontalPodAutoscalerConditionType, reason string, err error) {
	// A fault that lasts must not write an Event every period.
	if r.set(hpa, kind, verdict{false, reason, err.Error()}) {
		r.events.Event(hpa, corev1.EventTypeWarning, reason, err.Error())
	}
}

func (r *reconciler) set(hpa *autoscaler, kind autoscalingv2.HorizontalPodAutoscalerConditionType, v verdict) (changed bool) {
	conditions := &hpa.Status.Conditions
	i := slices.IndexFunc(*conditions, func(c autoscalingv2.HorizontalPodAutoscalerCondition) bool { return c.Type == kind })
	if i < 0 {
		i, *conditions = len(*conditions), append(*conditions, autoscalingv2.HorizontalPodAutoscalerCondition{Type: kind})
	}
	c, status := &(*conditions)[i], corev1.ConditionFalse
	if v.holds {
		status = corev1.ConditionTrue
	}
	if c.Status != status {
		c.Status, c.LastTransitionTime = status, metav1.NewTime(r.m.Clock.Now())
	}
	changed = c.Message != v.message
	c.Reason, c.Message = v.reason, v.message
	return changed
}
