package node

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

// forever stands for a toleration without a limit.
const forever = 100 * 365 * 24 * time.Hour

type evictor struct {
	m      *control.Manager
	events record.EventRecorder
	nodes  control.Store[*corev1.Node]
	onNode func(string) []*corev1.Pod
	// since holds when we first saw each NoExecute taint, by node. Counting from then, and not from
	// timeAdded, gives nodes their full time to come back after the control plane itself was down.
	since map[string]map[string]time.Time
}

// AddEviction adds the controller that deletes pods which do not, or no longer, tolerate a NoExecute taint.
func AddEviction(m *control.Manager) {
	store := m.Cache[*corev1.Pod]()
	e := &evictor{
		m: m, events: m.Recorder("taint-eviction-controller"), nodes: m.Cache[*corev1.Node](),
		onNode: pods.ByNode(store), since: map[string]map[string]time.Time{},
	}
	c := control.New(m, "taint-eviction", 1, e.reconcile)
	e.nodes.OnEither(func(node *corev1.Node) {
		if len(evictingTaints(node)) > 0 {
			c.Enqueue(node.Name)
		}
	})
	store.OnChange(func(_, pod *corev1.Pod) {
		if pod != nil && len(evictingTaints(e.nodes.Get("", pod.Spec.NodeName))) > 0 {
			c.Enqueue(pod.Spec.NodeName)
		}
	})
}

func evictingTaints(node *corev1.Node) []corev1.Taint {
	if node == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(t corev1.Taint) bool { return t.Effect != corev1.TaintEffectNoExecute })
}

func (e *evictor) reconcile(ctx context.Context, name string) (recheckIn time.Duration, _ error) {
	taints, now := evictingTaints(e.nodes.Get("", name)), e.m.Clock.Now()
	if len(taints) == 0 {
		delete(e.since, name)
		return 0, nil
	}
	since := map[string]time.Time{}
	for _, taint := range taints {
		if since[taint.Key] = e.since[name][taint.Key]; since[taint.Key].IsZero() {
			since[taint.Key] = now
		}
	}
	e.since[name] = since
	due := pods.Filter(e.onNode(name), func(pod *corev1.Pod) bool {
		left := timeLeft(pod, taints, since, now)
		if pods.Active(pod) && left < forever/2 {
			recheckIn = control.Sooner(recheckIn, left)
		}
		return pods.Active(pod) && left <= 0
	})
	return recheckIn, control.Each(due, func(pod *corev1.Pod) error {
		e.events.Eventf(pod, corev1.EventTypeNormal, "TaintManagerEviction", "Marking for deletion Pod %s", control.KeyOf(pod))
		return pods.Disrupt(ctx, e.m, pod, "DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint")
	})
}

// timeLeft returns how much longer a pod may stay. Of its tolerations for a taint, the first counts.
func timeLeft(pod *corev1.Pod, taints []corev1.Taint, since map[string]time.Time, now time.Time) time.Duration {
	left := forever
	for _, taint := range taints {
		i := slices.IndexFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return pods.Tolerates([]corev1.Toleration{t}, taint) })
		if i < 0 {
			return 0
		}
		if seconds := pod.Spec.Tolerations[i].TolerationSeconds; seconds != nil {
			arrived := pods.Condition(pod, corev1.PodScheduled).LastTransitionTime.Time
			start := slices.MaxFunc([]time.Time{since[taint.Key], pod.CreationTimestamp.Time, arrived}, time.Time.Compare)
			left = min(left, time.Duration(min(max(*seconds, 0), int64(forever/time.Second)))*time.Second-now.Sub(start))
		}
	}
	return left
}
