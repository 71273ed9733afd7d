package metrics

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"wherry.dev/wherry/apiserver/nodeclient"
)

type summary = stats.Summary

const (
	agentTimeout    = 5 * time.Second
	maxSummaryBytes = 16 << 20
	// window is reported as the span of a CPU rate. Agents average since they were last asked.
	window = 15 * time.Second
)

// fetchSummaries leaves out the nodes that do not answer: their pods then have no metrics.
func fetchSummaries(ctx context.Context, agents *nodeclient.Client, nodes sets.Set[string]) map[string]*summary {
	var mu sync.Mutex
	summaries := map[string]*summary{}
	var group errgroup.Group
	group.SetLimit(32)
	for node := range nodes {
		group.Go(func() error {
			summary, err := fetchSummary(ctx, agents, node)
			if err != nil {
				return fmt.Errorf("node %s: %w", node, err)
			}
			mu.Lock()
			defer mu.Unlock()
			summaries[node] = summary
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		klog.FromContext(ctx).V(1).Info("Metrics are incomplete", "cause", err)
	}
	return summaries
}

func fetchSummary(ctx context.Context, agents *nodeclient.Client, node string) (*summary, error) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	target, err := agents.Target(ctx, node, "/stats/summary")
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.URL.String()+"?only_cpu_and_memory=true", nil)
	if err != nil {
		return nil, err
	}
	response, err := target.Transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the agent answered %s", response.Status)
	}
	var s summary
	return &s, json.NewDecoder(io.LimitReader(response.Body, maxSummaryBytes)).Decode(&s)
}

func usage(cpu *stats.CPUStats, memory *stats.MemoryStats) (corev1.ResourceList, bool) {
	if cpu == nil || cpu.UsageNanoCores == nil || memory == nil || memory.WorkingSetBytes == nil {
		return nil, false
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:    *resource.NewScaledQuantity(int64(*cpu.UsageNanoCores), resource.Nano),
		corev1.ResourceMemory: *resource.NewQuantity(int64(*memory.WorkingSetBytes), resource.BinarySI),
	}, true
}

func metaOf(obj metav1.Object) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: obj.GetNamespace(), Name: obj.GetName(), Labels: obj.GetLabels(), CreationTimestamp: metav1.Now()}
}

func measureNode(node *corev1.Node, s *summary) (*metricsv1beta1.NodeMetrics, bool) {
	used, ok := usage(s.Node.CPU, s.Node.Memory)
	return &metricsv1beta1.NodeMetrics{ObjectMeta: metaOf(node), Timestamp: metav1.Now(), Window: metav1.Duration{Duration: window}, Usage: used}, ok
}

func measurePod(pod *corev1.Pod, s *summary) (*metricsv1beta1.PodMetrics, bool) {
	m := &metricsv1beta1.PodMetrics{ObjectMeta: metaOf(pod), Timestamp: metav1.Now(), Window: metav1.Duration{Duration: window}}
	for _, measured := range s.Pods {
		if measured.PodRef.UID != string(pod.UID) {
			continue
		}
		for _, c := range measured.Containers {
			if used, ok := usage(c.CPU, c.Memory); ok {
				m.Containers = append(m.Containers, metricsv1beta1.ContainerMetrics{Name: c.Name, Usage: used})
			}
		}
	}
	return m, len(m.Containers) > 0
}
