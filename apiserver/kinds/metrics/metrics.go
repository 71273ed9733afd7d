// Package metrics serves metrics.k8s.io, for kubectl top and autoscalers. Nothing is collected in the
// background: each request asks the agents that it concerns.
package metrics

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	quota "k8s.io/apiserver/pkg/quota/v1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"wherry.dev/wherry/apiserver/nodeclient"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry, agents *nodeclient.Client) {
	v := r.AddVersion(metricsv1beta1.SchemeGroupVersion, metricsv1beta1.AddToScheme)
	v.Serve("nodes", measured[*corev1.Node, *metricsv1beta1.NodeMetrics]{
		resource: "nodes", registry: r, agents: agents, list: &metricsv1beta1.NodeMetricsList{},
		nodeOf: func(node *corev1.Node) string { return node.Name }, measure: measureNode,
		Convertor: table.Convertor[*metricsv1beta1.NodeMetrics]{Empty: &metricsv1beta1.NodeMetrics{}, Row: func(m *metricsv1beta1.NodeMetrics) table.Row {
			return usageRow(m, m.Window, m.Usage)
		}},
	})
	v.Serve("pods", measured[*corev1.Pod, *metricsv1beta1.PodMetrics]{
		resource: "pods", registry: r, agents: agents, list: &metricsv1beta1.PodMetricsList{},
		nodeOf: func(pod *corev1.Pod) string { return pod.Spec.NodeName }, measure: measurePod,
		Convertor: table.Convertor[*metricsv1beta1.PodMetrics]{Empty: &metricsv1beta1.PodMetrics{}, Row: func(m *metricsv1beta1.PodMetrics) table.Row {
			var parts []corev1.ResourceList
			for _, c := range m.Containers {
				parts = append(parts, c.Usage)
			}
			return usageRow(m, m.Window, parts...)
		}},
	})
}

func usageRow(obj metav1.Object, window metav1.Duration, parts ...corev1.ResourceList) table.Row {
	var total corev1.ResourceList
	for _, part := range parts {
		total = quota.Add(total, part)
	}
	return table.Row{table.Name(obj), table.Text("cpu", total.Cpu().String()), table.Text("memory", total.Memory().String()), table.Text("Window", window.Duration.String())}
}

// measured serves the metrics M of the stored kind T.
type measured[T, M registry.Object] struct {
	table.Convertor[M]
	resource string
	registry *registry.Registry
	agents   *nodeclient.Client
	list     runtime.Object
	nodeOf   func(T) string
	measure  func(T, *summary) (M, bool)
}

func (m measured[T, M]) New() runtime.Object     { return m.Empty.DeepCopyObject() }
func (m measured[T, M]) NewList() runtime.Object { return m.list.DeepCopyObject() }
func (measured[T, M]) Destroy()                  {}
func (m measured[T, M]) GetSingularName() string { return "" }

func (m measured[T, M]) NamespaceScoped() bool { return m.resource == "pods" }

func (m measured[T, M]) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	found, err := m.collect(ctx, &metainternal.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name)})
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, apierrors.NewNotFound(metricsv1beta1.Resource(m.resource), name)
	}
	return found[0], nil
}

func (m measured[T, M]) List(ctx context.Context, options *metainternal.ListOptions) (runtime.Object, error) {
	found, err := m.collect(ctx, &metainternal.ListOptions{LabelSelector: options.LabelSelector, FieldSelector: options.FieldSelector})
	if err != nil {
		return nil, err
	}
	list := m.NewList()
	return list, meta.SetList(list, found)
}

func (m measured[T, M]) collect(ctx context.Context, options *metainternal.ListOptions) ([]runtime.Object, error) {
	list, err := registry.StoreOf[T](m.registry).List(ctx, options)
	if err != nil {
		return nil, err
	}
	subjects, err := meta.ExtractList(list)
	if err != nil {
		return nil, err
	}
	nodes := sets.New[string]()
	for _, subject := range subjects {
		nodes.Insert(m.nodeOf(subject.(T)))
	}
	summaries := fetchSummaries(ctx, m.agents, nodes.Delete(""))
	var found []runtime.Object
	for _, subject := range subjects {
		if summary := summaries[m.nodeOf(subject.(T))]; summary != nil {
			if metrics, ok := m.measure(subject.(T), summary); ok {
				found = append(found, metrics)
			}
		}
	}
	return found, nil
}
