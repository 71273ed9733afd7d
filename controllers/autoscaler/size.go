package autoscaler

import (
	"errors"
	"fmt"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

const (
	defaultTolerance = 0.1
	// A pod that has not been ready for a whole sample within warmUp of its start may be busy starting.
	warmUp = 5 * time.Minute
	// A pod that turned unready within firstProbe of its start has never been ready.
	firstProbe = 30 * time.Second
)

// A sizer works out the size at which a metric would meet its target.
type sizer struct {
	pods      []*corev1.Pod
	current   int32
	tolerance tolerance
	now       time.Time
}

type tolerance struct{ up, down float64 }

func toleranceOf(spec *autoscalingv2.HorizontalPodAutoscalerSpec) tolerance {
	of := func(q *resource.Quantity) float64 {
		if q == nil {
			return defaultTolerance
		}
		return q.AsApproximateFloat64()
	}
	up, down := rulesOf(spec)
	return tolerance{of(up.Tolerance), of(down.Tolerance)}
}

func (t tolerance) covers(ratio float64) bool { return 1-t.down <= ratio && ratio <= 1+t.up }

// A podSample is one pod's value. Only samples of CPU say when they began.
type podSample struct {
	value float64
	began time.Time
}

// usage is what the pods that count have used, and what they should have.
type usage struct {
	total, target float64
	pods          int
}

// perPod sizes by a metric that each pod has. Pods that are starting or have no sample are assumed to be
// whatever argues against the change, so that doubt only ever damps it.
func (s sizer) perPod(samples map[string]podSample, targetOf func(*corev1.Pod) (float64, error)) (int32, usage, error) {
	var measured, starting, unsampled usage
	for _, pod := range s.pods {
		target, err := targetOf(pod)
		if err != nil {
			return 0, usage{}, err
		}
		group := &measured
		sample, ok := samples[pod.Name]
		if pod.Status.Phase == corev1.PodPending || (ok && s.isStarting(pod, sample)) {
			group = &starting
		} else if !ok {
			group = &unsampled
		}
		group.total, group.target, group.pods = group.total+sample.value, group.target+target, group.pods+1
	}
	if measured.target <= 0 {
		return 0, usage{}, errors.New("no ready pod has a sample yet")
	}
	ratio, assumed := measured.total/measured.target, measured
	assumed.target, assumed.pods = assumed.target+unsampled.target, assumed.pods+unsampled.pods
	if ratio < 1 {
		assumed.total += unsampled.target
	} else {
		assumed.target, assumed.pods = assumed.target+starting.target, assumed.pods+starting.pods
	}
	damped := assumed.total / assumed.target
	size := replicas(damped * float64(assumed.pods))
	if s.tolerance.covers(damped) || (ratio < 1) != (damped < 1) || (ratio < 1) != (size < s.current) {
		size = s.current
	}
	return size, measured, nil
}

func (s sizer) isStarting(pod *corev1.Pod, sample podSample) bool {
	if sample.began.IsZero() {
		return false
	}
	started, changed := pod.Status.StartTime, pods.Condition(pod, corev1.PodReady).LastTransitionTime
	switch {
	case started == nil:
		return true
	case s.now.Sub(started.Time) < warmUp:
		return !pods.Ready(pod) || sample.began.Before(changed.Time)
	}
	return !pods.Ready(pod) && changed.Sub(started.Time) < firstProbe
}

// overall sizes by one value for the whole workload.
func (s sizer) overall(value float64, target autoscalingv2.MetricTarget) (int32, autoscalingv2.MetricValueStatus, error) {
	var size float64
	var status autoscalingv2.MetricValueStatus
	sharers := float64(s.current)
	switch {
	case target.AverageValue != nil && target.AverageValue.Sign() > 0:
		size, status.AverageValue = value/target.AverageValue.AsApproximateFloat64(), quantity(value/sharers)
	case target.Value != nil && target.Value.Sign() > 0:
		if sharers = float64(pods.Count(s.pods, pods.Ready)); sharers == 0 {
			return 0, status, errors.New("no pod is ready")
		}
		size, status.Value = value/target.Value.AsApproximateFloat64()*sharers, quantity(value)
	default:
		return 0, status, errors.New("the target needs a value or an averageValue above zero")
	}
	if s.tolerance.covers(size / sharers) {
		return s.current, status, nil
	}
	return replicas(size), status, nil
}

// requestOf returns what a pod, or one container of it, requests.
func requestOf(pod *corev1.Pod, container string, name corev1.ResourceName) (total float64, _ error) {
	if amount, ok := ptr.Deref(pod.Spec.Resources, corev1.ResourceRequirements{}).Requests[name]; ok && container == "" {
		return amount.AsApproximateFloat64(), nil
	}
	for _, c := range podinfo.Lasting(pod) {
		if container != "" && c.Name != container {
			continue
		}
		amount, ok := c.Resources.Requests[name]
		if !ok {
			return 0, fmt.Errorf("missing request for %s in container %s of Pod %s", name, c.Name, pod.Name)
		}
		total += amount.AsApproximateFloat64()
	}
	return total, nil
}

func quantity(value float64) *resource.Quantity {
	if value > 1e15 {
		return resource.NewQuantity(int64(min(value, 1e18)), resource.DecimalSI)
	}
	return resource.NewMilliQuantity(int64(value*1000+0.5), resource.DecimalSI)
}
