package pods

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/stats"
)

// Pod is a pod as its worker last saw it, with a status that the API may not have yet. It must not be changed.
type Pod = stats.Pod

func (w *worker) snapshot(pod *corev1.Pod) *Pod {
	view := &Pod{Pod: pod, Dir: string(w.dir), Ending: w.ending(), Volume: w.volumes.Get}
	if sandbox := w.sandbox(); sandbox != nil {
		view.Sandbox = sandbox.Container
	}
	for _, i := range w.Instances {
		if !i.IsSandbox() && !i.Gone && i.State != engine.Created {
			view.Containers = append(view.Containers, i.Container)
		}
	}
	return view
}

// Pods returns the pods that the API assigns to this node.
func (m *Manager) Pods() []*Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	var pods []*Pod
	for _, w := range m.workers {
		if !w.departed {
			pods = append(pods, w.view.Load())
		}
	}
	return pods
}

// lookupPatience bounds Lookup's wait, which lasts as long as the engine is down.
const lookupPatience = 5 * time.Second

// Lookup returns one of Pods, or nil. It waits for the pod's containers to be known, as they are not for a
// moment after the agent starts.
func (m *Manager) Lookup(ctx context.Context, namespace, name string) *Pod {
	ctx, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	_, _ = m.adopted.wait(ctx)
	var found *worker
	m.mu.Lock()
	for _, w := range m.workers {
		if pod := w.view.Load(); !w.departed && pod.Namespace == namespace && pod.Name == name {
			found = w.worker
		}
	}
	m.mu.Unlock()
	if found == nil {
		return nil
	}
	_, _ = found.viewed.wait(ctx)
	return found.view.Load()
}

// Evict fails a pod, and stops its containers within the grace period.
func (m *Manager) Evict(uid types.UID, message string, grace time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w := m.workers[uid]; w != nil {
		w.tell(func(in *inbox) { in.failure, in.grace = verdict{reasonEvicted, message}, grace })
	}
}

// StatusOf returns the status of any container of a pod, which is empty if there is none.
func StatusOf(pod *corev1.Pod, name string) corev1.ContainerStatus {
	for _, cs := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		if cs.Name == name {
			return cs
		}
	}
	return corev1.ContainerStatus{}
}

// EngineID returns the engine's id for a container id of a status.
func EngineID(statusID string) string { return strings.TrimPrefix(statusID, idScheme) }
