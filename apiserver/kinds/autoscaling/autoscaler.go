// Package autoscaling declares HorizontalPodAutoscalers. They are stored as v2, and v1 is a view.
package autoscaling

import (
	"fmt"
	"strings"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

type autoscaler = autoscalingv2.HorizontalPodAutoscaler

// Install declares the group.
func Install(r *registry.Registry) {
	stored := registry.Add(r.AddVersion(autoscalingv2.SchemeGroupVersion, autoscalingv2.AddToScheme), autoscalerKind)
	registry.AddView(r.AddVersion(autoscalingv1.SchemeGroupVersion, autoscalingv1.AddToScheme), stored,
		registry.View[*autoscalingv1.HorizontalPodAutoscaler, *autoscaler]{ToStored: fromV1, FromStored: toV1})
}

var autoscalerKind = registry.Kind[*autoscaler]{
	Resource:   "horizontalpodautoscalers",
	ShortNames: []string{"hpa"},
	Categories: registry.InAll,
	Generation: true,
	Default:    defaultAutoscaler,
	Validate:   validateAutoscaler,
	Row: func(a *autoscaler) table.Row {
		return table.Row{
			table.Name(a), table.Text("Reference", a.Spec.ScaleTargetRef.Kind+"/"+a.Spec.ScaleTargetRef.Name), table.OrNone("Targets", targets(a)),
			table.Textf("MinPods", "%d", ptr.Deref(a.Spec.MinReplicas, 1)), table.Number("MaxPods", a.Spec.MaxReplicas),
			table.Number("Replicas", a.Status.CurrentReplicas), table.Age(a),
		}
	},
}

func cpuMetric(utilization int32) autoscalingv2.MetricSpec {
	return autoscalingv2.MetricSpec{Type: autoscalingv2.ResourceMetricSourceType, Resource: &autoscalingv2.ResourceMetricSource{
		Name: corev1.ResourceCPU, Target: autoscalingv2.MetricTarget{Type: autoscalingv2.UtilizationMetricType, AverageUtilization: &utilization},
	}}
}

func defaultAutoscaler(a *autoscaler) {
	registry.DefaultPtr(&a.Spec.MinReplicas, 1)
	if len(a.Spec.Metrics) == 0 {
		a.Spec.Metrics = []autoscalingv2.MetricSpec{cpuMetric(80)}
	}
	behavior := a.Spec.Behavior
	if behavior == nil {
		return
	}
	double := autoscalingv2.HPAScalingPolicy{Type: autoscalingv2.PercentScalingPolicy, Value: 100, PeriodSeconds: 15}
	defaultRules(&behavior.ScaleUp, autoscalingv2.HPAScalingPolicy{Type: autoscalingv2.PodsScalingPolicy, Value: 4, PeriodSeconds: 15}, double)
	defaultRules(&behavior.ScaleDown, double)
	registry.DefaultPtr(&behavior.ScaleUp.StabilizationWindowSeconds, 0)
}

func defaultRules(rules **autoscalingv2.HPAScalingRules, policies ...autoscalingv2.HPAScalingPolicy) {
	registry.DefaultPtr(rules, autoscalingv2.HPAScalingRules{})
	registry.DefaultPtr(&(*rules).SelectPolicy, autoscalingv2.MaxChangePolicySelect)
	if (*rules).Policies == nil {
		(*rules).Policies = policies
	}
}

func validateAutoscaler(f check.Field, a *autoscaler) {
	f = f.At("spec")
	spec := &a.Spec
	f.At("minReplicas").AtLeast(spec.MinReplicas, 1)
	f.At("maxReplicas").AtLeast(&spec.MaxReplicas, max(1, *spec.MinReplicas))
	target := spec.ScaleTargetRef
	validateReference(f.At("scaleTargetRef"), target)
	f.At("scaleTargetRef", "apiVersion").Want(strings.Contains(target.APIVersion, "/") || target.Kind == "ReplicationController", target.APIVersion, "must specify an API group")
	f.At("metrics").Each(spec.Metrics, validateMetric)
	if spec.Behavior != nil {
		f.At("behavior", "scaleUp").IfSet(spec.Behavior.ScaleUp, validateRules)
		f.At("behavior", "scaleDown").IfSet(spec.Behavior.ScaleDown, validateRules)
	}
}

func validateReference(f check.Field, ref autoscalingv2.CrossVersionObjectReference) {
	f.At("kind").Required(ref.Kind, check.PathSegment)
	f.At("name").Required(ref.Name, check.PathSegment)
}

func validateRules(f check.Field, rules *autoscalingv2.HPAScalingRules) {
	f.At("stabilizationWindowSeconds").Between(rules.StabilizationWindowSeconds, 0, 3600)
	f.At("selectPolicy").OptionalEnum(rules.SelectPolicy, autoscalingv2.MaxChangePolicySelect, autoscalingv2.MinChangePolicySelect, autoscalingv2.DisabledPolicySelect)
	f.At("policies").Require(len(rules.Policies) > 0)
	f.At("policies").Each(rules.Policies, func(f check.Field, policy *autoscalingv2.HPAScalingPolicy) {
		f.At("type").Enum(policy.Type, autoscalingv2.PodsScalingPolicy, autoscalingv2.PercentScalingPolicy)
		f.At("value").AtLeast(&policy.Value, 1)
		f.At("periodSeconds").Between(&policy.PeriodSeconds, 1, 1800)
	})
	if rules.Tolerance != nil {
		f.At("tolerance").NonNegativeQuantity(*rules.Tolerance)
	}
}

func validateMetric(f check.Field, metric *autoscalingv2.MetricSpec) {
	f.At("type").RequiredEnum(metric.Type, autoscalingv2.ObjectMetricSourceType, autoscalingv2.PodsMetricSourceType,
		autoscalingv2.ResourceMetricSourceType, autoscalingv2.ContainerResourceMetricSourceType, autoscalingv2.ExternalMetricSourceType)
	f.Selected(string(metric.Type), check.Members(metric))
	if m := metric.Object; m != nil {
		validateReference(f.At("object", "describedObject"), m.DescribedObject)
		f.At("object", "metric", "name").Required(m.Metric.Name, check.PathSegment)
		validateTarget(f.At("object", "target"), m.Target, "averageValue", m.Target.Value != nil || m.Target.AverageValue != nil)
	}
	if m := metric.Pods; m != nil {
		f.At("pods", "metric", "name").Required(m.Metric.Name, check.PathSegment)
		validateTarget(f.At("pods", "target"), m.Target, "averageValue", m.Target.AverageValue != nil)
	}
	if m := metric.External; m != nil {
		f.At("external", "metric", "name").Required(m.Metric.Name, check.PathSegment)
		validateTarget(f.At("external", "target"), m.Target, "averageValue", m.Target.Value != nil || m.Target.AverageValue != nil)
		f.At("external", "target", "value").Forbid(m.Target.Value != nil && m.Target.AverageValue != nil, "may not be set together with averageValue")
	}
	if m := metric.Resource; m != nil {
		validateResourceMetric(f.At("resource"), m.Name, m.Target)
	}
	if m := metric.ContainerResource; m != nil {
		f.At("containerResource", "container").Required(m.Container, check.DNSLabel)
		f.At("containerResource", "name").Optional(string(m.Name), podspec.ContainerResourceName)
		validateResourceMetric(f.At("containerResource"), m.Name, m.Target)
	}
}

func validateResourceMetric(f check.Field, name corev1.ResourceName, target autoscalingv2.MetricTarget) {
	f.At("name").Require(name != "")
	validateTarget(f.At("target"), target, "averageUtilization", target.AverageUtilization != nil || target.AverageValue != nil)
	f.At("target", "averageValue").Forbid(target.AverageUtilization != nil && target.AverageValue != nil, "may not be set together with averageUtilization")
}

// validateTarget reports a target that has no figure of use to its metric under the field usual.
func validateTarget(f check.Field, target autoscalingv2.MetricTarget, usual string, usable bool) {
	f.At(usual).Require(usable)
	f.At("type").RequiredEnum(target.Type, autoscalingv2.UtilizationMetricType, autoscalingv2.ValueMetricType, autoscalingv2.AverageValueMetricType)
	f.At("value").Want(target.Value == nil || target.Value.Sign() > 0, target.Value, "must be positive")
	f.At("averageValue").Want(target.AverageValue == nil || target.AverageValue.Sign() > 0, target.AverageValue, "must be positive")
	f.At("averageUtilization").AtLeast(target.AverageUtilization, 1)
}

// targets shows the first metrics as current/target.
func targets(a *autoscaler) string {
	const shown = 2
	var pairs []string
	for i, metric := range a.Spec.Metrics[:min(len(a.Spec.Metrics), shown)] {
		var status autoscalingv2.MetricStatus
		if i < len(a.Status.CurrentMetrics) {
			status = a.Status.CurrentMetrics[i]
		}
		pairs = append(pairs, describeMetric(metric, status))
	}
	if more := len(a.Spec.Metrics) - shown; more > 0 {
		return fmt.Sprintf("%s + %d more...", strings.Join(pairs, ", "), more)
	}
	return strings.Join(pairs, ", ")
}

func describeMetric(m autoscalingv2.MetricSpec, s autoscalingv2.MetricStatus) string {
	switch {
	case m.Resource != nil:
		return string(m.Resource.Name) + ": " + ratio(ptr.Deref(s.Resource, autoscalingv2.ResourceMetricStatus{}).Current, m.Resource.Target, "")
	case m.ContainerResource != nil:
		return string(m.ContainerResource.Name) + ": " + ratio(ptr.Deref(s.ContainerResource, autoscalingv2.ContainerResourceMetricStatus{}).Current, m.ContainerResource.Target, "")
	case m.Pods != nil:
		return ratio(ptr.Deref(s.Pods, autoscalingv2.PodsMetricStatus{}).Current, m.Pods.Target, "")
	case m.Object != nil:
		return ratio(ptr.Deref(s.Object, autoscalingv2.ObjectMetricStatus{}).Current, m.Object.Target, " (avg)")
	default:
		return ratio(ptr.Deref(s.External, autoscalingv2.ExternalMetricStatus{}).Current, m.External.Target, " (avg)")
	}
}

func ratio(current autoscalingv2.MetricValueStatus, target autoscalingv2.MetricTarget, averageMark string) string {
	now, want := current.Value, target.Value
	switch {
	case target.AverageUtilization != nil && current.AverageUtilization != nil:
		return fmt.Sprintf("%d%%/%d%%", *current.AverageUtilization, *target.AverageUtilization)
	case target.AverageUtilization != nil:
		return fmt.Sprintf("<unknown>/%d%%", *target.AverageUtilization)
	case target.AverageValue != nil:
		now, want = current.AverageValue, target.AverageValue
	default:
		averageMark = ""
	}
	if now == nil {
		return "<unknown>/" + want.String() + averageMark
	}
	return now.String() + "/" + want.String() + averageMark
}
