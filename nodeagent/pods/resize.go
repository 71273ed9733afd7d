package pods

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/stats"
)

// deferredRetry is how often a resize asks again for room that other pods hold.
const deferredRetry = 5 * time.Second

// grantedInStatus returns each container's resources as last reported, or else as in the spec.
func grantedInStatus(pod *corev1.Pod) map[string]corev1.ResourceRequirements {
	granted := requested(pod)
	for _, cs := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if cs.Resources != nil {
			granted[cs.Name] = *cs.Resources
		}
	}
	return granted
}

func requested(pod *corev1.Pod) map[string]corev1.ResourceRequirements {
	resources := map[string]corev1.ResourceRequirements{}
	for c := range podspec.Containers(pod) {
		resources[c.Name] = c.Resources
	}
	return resources
}

// withResources returns the pod itself if it already has these resources, and otherwise a copy that does.
func withResources(pod *corev1.Pod, granted map[string]corev1.ResourceRequirements) *corev1.Pod {
	same := true
	for c := range podspec.Containers(pod) {
		same = same && equality.Semantic.DeepEqual(c.Resources, granted[c.Name])
	}
	if same {
		return pod
	}
	held := pod.DeepCopy()
	for c := range podspec.Containers(held) {
		c.Resources = granted[c.Name]
	}
	return held
}

// grantResize sets the world's pod, with new resources if the node has room for them.
func (w *worker) grantResize() (retryIn time.Duration) {
	w.Pod, w.ResizePending = withResources(w.pod, w.granted), verdict{}
	if w.Pod == w.pod || w.ending() {
		return 0
	}
	switch w.ResizePending = w.ledger.resize(w.pod, w.allocatable()); w.ResizePending.Reason {
	case "":
		w.Pod, w.granted, w.refresh.current = w.pod, requested(w.pod), false
	case corev1.PodReasonDeferred:
		return deferredRetry
	}
	return 0
}

func (w *worker) resize(ctx context.Context, i *instance) {
	pod, running := w.Pod, i.Container
	c, _ := podspec.Find(pod, i.Name)
	to := podspec.Resources(c.Resources)
	shrinks := to.MemoryBytes > 0 && to.MemoryBytes != podspec.Resources(i.Applied).MemoryBytes
	w.spawn(ctx, task{resizing, i.ID}, func(ctx context.Context) error {
		// On cgroup v2 the kernel would meet the new limit by killing the container.
		if usage, err := stats.OfProcess(running.PID, running.ID); shrinks && err == nil && int64(usage.WorkingSet) > to.MemoryBytes {
			return &trouble{error: fmt.Errorf("container %s uses more memory than its new limit", c.Name), about: c.Reference(pod), event: "ResizeError"}
		}
		if err := w.Containers.Resize(ctx, running.ID, to); err != nil {
			return &trouble{error: fmt.Errorf("resizing container %s: %w", c.Name, err), about: c.Reference(pod), event: "ResizeError"}
		}
		w.Events.Eventf(c.Reference(pod), corev1.EventTypeNormal, "ResizeCompleted", "Resized container %s", c.Name)
		return nil
	}, func(err error) {
		if err == nil {
			i.Applied = c.Resources
		}
	})
}
