package autoscaling

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// v2FieldsAnnotation carries what v1 cannot express through a v1 client's read and write.
const v2FieldsAnnotation = "autoscaling.wherry.dev/v2-fields"

type v2Fields struct {
	Metrics        []autoscalingv2.MetricSpec                       `json:"metrics,omitempty"`
	Behavior       *autoscalingv2.HorizontalPodAutoscalerBehavior   `json:"behavior,omitempty"`
	CurrentMetrics []autoscalingv2.MetricStatus                     `json:"currentMetrics,omitempty"`
	Conditions     []autoscalingv2.HorizontalPodAutoscalerCondition `json:"conditions,omitempty"`
}

func isCPUUtilization(m autoscalingv2.MetricSpec) bool {
	return m.Resource != nil && m.Resource.Name == corev1.ResourceCPU && m.Resource.Target.AverageUtilization != nil
}

func currentCPUUtilization(metrics []autoscalingv2.MetricStatus) *int32 {
	for _, m := range metrics {
		if m.Resource != nil && m.Resource.Name == corev1.ResourceCPU {
			return m.Resource.Current.AverageUtilization
		}
	}
	return nil
}

func toV1(a *autoscaler) (*autoscalingv1.HorizontalPodAutoscaler, error) {
	out := &autoscalingv1.HorizontalPodAutoscaler{
		ObjectMeta: a.ObjectMeta,
		Spec: autoscalingv1.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv1.CrossVersionObjectReference(a.Spec.ScaleTargetRef), MinReplicas: a.Spec.MinReplicas, MaxReplicas: a.Spec.MaxReplicas,
		},
		Status: autoscalingv1.HorizontalPodAutoscalerStatus{
			ObservedGeneration: a.Status.ObservedGeneration, LastScaleTime: a.Status.LastScaleTime, CurrentReplicas: a.Status.CurrentReplicas,
			DesiredReplicas: a.Status.DesiredReplicas, CurrentCPUUtilizationPercentage: currentCPUUtilization(a.Status.CurrentMetrics),
		},
	}
	rest := v2Fields{Metrics: a.Spec.Metrics, Behavior: a.Spec.Behavior, CurrentMetrics: a.Status.CurrentMetrics, Conditions: a.Status.Conditions}
	if i := slices.IndexFunc(a.Spec.Metrics, isCPUUtilization); i >= 0 {
		out.Spec.TargetCPUUtilizationPercentage = a.Spec.Metrics[i].Resource.Target.AverageUtilization
		if len(rest.Metrics) == 1 {
			rest.Metrics = nil
		}
	}
	encoded, err := json.Marshal(rest)
	if err == nil && string(encoded) != "{}" {
		out.Annotations = maps.Clone(out.Annotations)
		metav1.SetMetaDataAnnotation(&out.ObjectMeta, v2FieldsAnnotation, string(encoded))
	}
	return out, err
}

func fromV1(in *autoscalingv1.HorizontalPodAutoscaler) (*autoscaler, error) {
	var rest v2Fields
	if encoded, ok := in.Annotations[v2FieldsAnnotation]; ok {
		if err := json.Unmarshal([]byte(encoded), &rest); err != nil {
			return nil, fmt.Errorf("reading the annotation %s: %w", v2FieldsAnnotation, err)
		}
	}
	switch target, i := in.Spec.TargetCPUUtilizationPercentage, slices.IndexFunc(rest.Metrics, isCPUUtilization); {
	case target == nil:
		rest.Metrics = slices.DeleteFunc(rest.Metrics, isCPUUtilization)
	case i >= 0:
		rest.Metrics[i] = cpuMetric(*target)
	default:
		rest.Metrics = append(rest.Metrics, cpuMetric(*target))
	}
	if current := in.Status.CurrentCPUUtilizationPercentage; current != nil && currentCPUUtilization(rest.CurrentMetrics) == nil {
		rest.CurrentMetrics = append(rest.CurrentMetrics, autoscalingv2.MetricStatus{Type: autoscalingv2.ResourceMetricSourceType,
			Resource: &autoscalingv2.ResourceMetricStatus{Name: corev1.ResourceCPU, Current: autoscalingv2.MetricValueStatus{AverageUtilization: current}},
		})
	}
	a := &autoscaler{
		ObjectMeta: in.ObjectMeta,
		Spec: autoscalingv2.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv2.CrossVersionObjectReference(in.Spec.ScaleTargetRef), MinReplicas: in.Spec.MinReplicas,
			MaxReplicas: in.Spec.MaxReplicas, Metrics: rest.Metrics, Behavior: rest.Behavior,
		},
		Status: autoscalingv2.HorizontalPodAutoscalerStatus{
			ObservedGeneration: in.Status.ObservedGeneration, LastScaleTime: in.Status.LastScaleTime, CurrentReplicas: in.Status.CurrentReplicas,
			DesiredReplicas: in.Status.DesiredReplicas, CurrentMetrics: rest.CurrentMetrics, Conditions: rest.Conditions,
		},
	}
	a.Annotations = maps.Clone(a.Annotations)
	delete(a.Annotations, v2FieldsAnnotation)
	defaultAutoscaler(a)
	return a, nil
}
