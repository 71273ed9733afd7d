package autoscaler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/rest"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"wherry.dev/wherry/controllers/internal/control"
)

// A gauge reads the three metrics APIs for one workload.
type gauge struct {
	sizer
	api                 rest.Interface
	kinds               *control.Kinds
	namespace, selector string
}

type reading struct {
	name   string
	size   int32
	status autoscalingv2.MetricStatus
}

// values is what the custom and external metrics APIs have in common, in all their versions.
type values struct {
	Items []struct {
		DescribedObject corev1.ObjectReference `json:"describedObject"`
		Value           resource.Quantity      `json:"value"`
	} `json:"items"`
}

// read names the metric even when it fails.
func (g gauge) read(ctx context.Context, spec autoscalingv2.MetricSpec) (r reading, err error) {
	r.status.Type = spec.Type
	switch {
	case spec.Resource != nil:
		s := &autoscalingv2.ResourceMetricStatus{Name: spec.Resource.Name}
		r.name, r.status.Resource = fmt.Sprintf("%s resource utilization", s.Name), s
		r.size, s.Current, err = g.resource(ctx, s.Name, "", spec.Resource.Target)
	case spec.ContainerResource != nil:
		s := &autoscalingv2.ContainerResourceMetricStatus{Name: spec.ContainerResource.Name, Container: spec.ContainerResource.Container}
		r.name, r.status.ContainerResource = fmt.Sprintf("%s container resource utilization", s.Name), s
		r.size, s.Current, err = g.resource(ctx, s.Name, s.Container, spec.ContainerResource.Target)
	case spec.Pods != nil:
		s := &autoscalingv2.PodsMetricStatus{Metric: spec.Pods.Metric}
		r.name, r.status.Pods = "pods metric "+s.Metric.Name, s
		r.size, s.Current, err = g.podsMetric(ctx, spec.Pods)
	case spec.Object != nil:
		s := &autoscalingv2.ObjectMetricStatus{Metric: spec.Object.Metric, DescribedObject: spec.Object.DescribedObject}
		r.name, r.status.Object = s.DescribedObject.Kind+" metric "+s.Metric.Name, s
		r.size, s.Current, err = g.object(ctx, spec.Object)
	case spec.External != nil:
		s := &autoscalingv2.ExternalMetricStatus{Metric: spec.External.Metric}
		r.name, r.status.External = "external metric "+s.Metric.Name, s
		r.size, s.Current, err = g.external(ctx, spec.External)
	default:
		r.name, err = "a metric", errors.New("it has no source")
	}
	return r, err
}

func (g gauge) resource(ctx context.Context, name corev1.ResourceName, container string, target autoscalingv2.MetricTarget) (int32, autoscalingv2.MetricValueStatus, error) {
	var list metricsv1beta1.PodMetricsList
	request := g.api.Get().AbsPath("/apis/metrics.k8s.io/v1beta1").Namespace(g.namespace).Resource("pods").Param("labelSelector", g.selector)
	if err := control.Decode(ctx, request, &list); err != nil {
		return 0, autoscalingv2.MetricValueStatus{}, err
	}
	samples := map[string]podSample{}
	for _, pod := range list.Items {
		for _, c := range pod.Containers {
			if amount, ok := c.Usage[name]; ok && (container == "" || c.Name == container) {
				sample := podSample{value: samples[pod.Name].value + amount.AsApproximateFloat64()}
				if name == corev1.ResourceCPU {
					sample.began = pod.Timestamp.Add(-pod.Window.Duration)
				}
				samples[pod.Name] = sample
			}
		}
	}
	if target.AverageUtilization == nil {
		return g.average(samples, target)
	}
	percent := float64(*target.AverageUtilization)
	size, used, err := g.perPod(samples, func(pod *corev1.Pod) (float64, error) {
		requested, err := requestOf(pod, container, name)
		return requested * percent / 100, err
	})
	if err != nil {
		return 0, autoscalingv2.MetricValueStatus{}, err
	}
	return size, autoscalingv2.MetricValueStatus{
		AverageValue: quantity(used.total / float64(used.pods)), AverageUtilization: new(int32(min(used.total/used.target*percent+1e-6, 1e9))),
	}, nil
}

func (g gauge) average(samples map[string]podSample, target autoscalingv2.MetricTarget) (int32, autoscalingv2.MetricValueStatus, error) {
	if target.AverageValue == nil {
		return 0, autoscalingv2.MetricValueStatus{}, errors.New("the target needs an averageValue")
	}
	size, used, err := g.perPod(samples, func(*corev1.Pod) (float64, error) { return target.AverageValue.AsApproximateFloat64(), nil })
	return size, autoscalingv2.MetricValueStatus{AverageValue: quantity(used.total / float64(max(used.pods, 1)))}, err
}

func (g gauge) podsMetric(ctx context.Context, spec *autoscalingv2.PodsMetricSource) (int32, autoscalingv2.MetricValueStatus, error) {
	list, err := g.custom(ctx, "pods", "*", spec.Metric)
	if err != nil {
		return 0, autoscalingv2.MetricValueStatus{}, err
	}
	samples := map[string]podSample{}
	for _, item := range list.Items {
		samples[item.DescribedObject.Name] = podSample{value: item.Value.AsApproximateFloat64()}
	}
	return g.average(samples, spec.Target)
}

func (g gauge) object(ctx context.Context, spec *autoscalingv2.ObjectMetricSource) (int32, autoscalingv2.MetricValueStatus, error) {
	ref := spec.DescribedObject
	kind, ok := g.kinds.Get(schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind())
	if !ok {
		return 0, autoscalingv2.MetricValueStatus{}, fmt.Errorf("no kind %q is served for %q", ref.Kind, ref.APIVersion)
	}
	list, err := g.custom(ctx, kind.Resource.GroupResource().String(), ref.Name, spec.Metric)
	return g.sum(list, err, spec.Target)
}

func (g gauge) custom(ctx context.Context, resource, name string, metric autoscalingv2.MetricIdentifier) (list values, err error) {
	for _, version := range []string{"v1beta2", "v1beta1"} {
		request := g.api.Get().AbsPath("/apis/custom.metrics.k8s.io", version).Namespace(g.namespace)
		if resource == "namespaces" { // An autoscaler can ask only about its own.
			request.Resource("metrics").Name(metric.Name)
		} else {
			request.Resource(resource).Name(name).SubResource(metric.Name)
		}
		if name == "*" {
			request.Param("labelSelector", g.selector)
		}
		if err = list.fetch(ctx, request, "metricLabelSelector", metric.Selector); !apierrors.IsNotFound(err) {
			break
		}
	}
	return list, err
}

func (g gauge) external(ctx context.Context, spec *autoscalingv2.ExternalMetricSource) (int32, autoscalingv2.MetricValueStatus, error) {
	var list values
	request := g.api.Get().AbsPath("/apis/external.metrics.k8s.io/v1beta1").Namespace(g.namespace).Resource(spec.Metric.Name)
	err := list.fetch(ctx, request, "labelSelector", spec.Metric.Selector)
	return g.sum(list, err, spec.Target)
}

func (g gauge) sum(list values, err error, target autoscalingv2.MetricTarget) (int32, autoscalingv2.MetricValueStatus, error) {
	if err != nil || len(list.Items) == 0 {
		return 0, autoscalingv2.MetricValueStatus{}, cmp.Or(err, errors.New("the metrics API returned no value"))
	}
	var total float64
	for _, item := range list.Items {
		total += item.Value.AsApproximateFloat64()
	}
	return g.overall(total, target)
}

// fetch sends a request with a metric's selector, which the API server has not validated.
func (v *values) fetch(ctx context.Context, request *rest.Request, parameter string, selector *metav1.LabelSelector) error {
	if faults := validation.ValidateLabelSelector(selector, validation.LabelSelectorValidationOptions{}, field.NewPath("selector")); len(faults) > 0 {
		// They come in no order, and each change of the message would write an Event.
		first := slices.MinFunc(faults, func(a, b *field.Error) int { return cmp.Compare(a.Error(), b.Error()) })
		return fmt.Errorf("the metric's selector is malformed: %w", first)
	}
	if selector != nil {
		parsed, err := metav1.LabelSelectorAsSelector(selector)
		if err != nil {
			return err
		}
		request.Param(parameter, parsed.String())
	}
	return control.Decode(ctx, request, v)
}
