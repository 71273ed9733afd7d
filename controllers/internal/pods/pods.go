// Package pods holds what the controllers know about pods in common: their states, and how to make and end them.
package pods

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/podinfo"
)

// Active reports whether a pod runs or is meant to.
func Active(pod *corev1.Pod) bool { return !podinfo.Ended(pod) && pod.DeletionTimestamp == nil }

// Terminating reports whether a pod was deleted but may still run.
func Terminating(pod *corev1.Pod) bool { return !podinfo.Ended(pod) && pod.DeletionTimestamp != nil }

// Condition returns a pod's condition of a type, or the zero one.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return pod.Status.Conditions[i]
	}
	return corev1.PodCondition{}
}

// SetCondition sets a condition, keeping its time of transition if the status stays.
func SetCondition(pod *corev1.Pod, condition corev1.PodCondition, now time.Time) {
	condition.LastTransitionTime, condition.ObservedGeneration = metav1.NewTime(now), pod.Generation
	for i, old := range pod.Status.Conditions {
		if old.Type == condition.Type {
			if old.Status == condition.Status {
				condition.LastTransitionTime = old.LastTransitionTime
			}
			pod.Status.Conditions[i] = condition
			return
		}
	}
	pod.Status.Conditions = append(pod.Status.Conditions, condition)
}

// Ready reports whether a pod says that it can serve.
func Ready(pod *corev1.Pod) bool {
	return Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

// Availability judges pods by a workload's minReadySeconds.
type Availability struct {
	MinReadySeconds int32
	Now             time.Time
}

// Has reports whether a pod is active and has been ready for long enough.
func (a Availability) Has(pod *corev1.Pod) bool { return Active(pod) && Ready(pod) && a.left(pod) <= 0 }

// Next returns how long it is until one more of the pods becomes available by waiting, or zero.
func (a Availability) Next(pods []*corev1.Pod) (wait time.Duration) {
	for _, pod := range pods {
		if Active(pod) && Ready(pod) {
			wait = control.Sooner(wait, a.left(pod))
		}
	}
	return wait
}

func (a Availability) left(pod *corev1.Pod) time.Duration {
	if a.MinReadySeconds == 0 { // The node's clock may be ahead of ours.
		return 0
	}
	return Condition(pod, corev1.PodReady).LastTransitionTime.Add(time.Duration(a.MinReadySeconds) * time.Second).Sub(a.Now)
}

// Filter returns the pods that pass a test.
func Filter(pods []*corev1.Pod, test func(*corev1.Pod) bool) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !test(pod) })
}

// Count returns how many pods pass a test.
func Count(pods []*corev1.Pod, test func(*corev1.Pod) bool) (n int32) {
	for _, pod := range pods {
		if test(pod) {
			n++
		}
	}
	return n
}

// Share resolves a count or percentage of total pods. One that is missing is zero.
func Share(amount *intstr.IntOrString, total int32, roundUp bool) int32 {
	n, _ := intstr.GetScaledValueFromIntOrPercent(amount, int(total), roundUp) // The API has checked its form.
	return int32(min(n, 1<<30))
}

// FromTemplate returns a pod for a controller, named by a prefix.
func FromTemplate(template *corev1.PodTemplateSpec, owner metav1.Object, kind schema.GroupVersionKind) *corev1.Pod {
	template = template.DeepCopy()
	return &corev1.Pod{
		Namespace: owner.GetNamespace(), GenerateName: owner.GetName() + "-",
		Labels: template.Labels, Annotations: template.Annotations, Finalizers: template.Finalizers,
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, kind)},
		Spec:            template.Spec,
	}
}

// LeastMissed returns the n pods whose loss matters least, and keeps the rest spread over the nodes.
func LeastMissed(pods []*corev1.Pod, n int, available Availability) []*corev1.Pod {
	youngestFirst := func(a, b *corev1.Pod) int {
		return cmp.Or(
			Condition(b, corev1.PodReady).LastTransitionTime.Compare(Condition(a, corev1.PodReady).LastTransitionTime.Time),
			cmp.Compare(restarts(b), restarts(a)), control.OldestFirst(b, a))
	}
	pods = slices.SortedFunc(slices.Values(pods), youngestFirst)
	// A pod's depth is how many older siblings share its node.
	depth, onNode := map[*corev1.Pod]int{}, map[string]int{}
	for _, pod := range slices.Backward(pods) {
		depth[pod] = onNode[pod.Spec.NodeName]
		onNode[pod.Spec.NodeName]++
	}
	progress := func(pod *corev1.Pod) int {
		stages := []bool{pod.Spec.NodeName != "", pod.Status.Phase == corev1.PodRunning, Ready(pod), available.Has(pod), false}
		return slices.Index(stages, false)
	}
	slices.SortStableFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(progress(a), progress(b)), cmp.Compare(deletionCost(a), deletionCost(b)), cmp.Compare(depth[b], depth[a]))
	})
	return pods[:min(n, len(pods))]
}

func deletionCost(pod *corev1.Pod) int {
	cost, _ := strconv.Atoi(pod.Annotations[corev1.PodDeletionCost])
	return cost
}

func restarts(pod *corev1.Pod) (most int32) {
	for _, status := range pod.Status.ContainerStatuses {
		most = max(most, status.RestartCount)
	}
	return most
}

// EndedAt returns when the last container of an ended pod stopped, or the best guess at it.
func EndedAt(pod *corev1.Pod) time.Time {
	var last time.Time
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if t := status.State.Terminated; t != nil && t.FinishedAt.After(last) {
			last = t.FinishedAt.Time
		}
	}
	for _, t := range []time.Time{last, Condition(pod, corev1.PodReady).LastTransitionTime.Time} {
		if !t.IsZero() {
			return t
		}
	}
	return pod.CreationTimestamp.Time
}

// ByNode returns a look-up of the pods on a node. Those without one are under the empty name.
func ByNode(store control.Store[*corev1.Pod]) func(node string) []*corev1.Pod {
	return store.Index("node", func(pod *corev1.Pod) []string { return []string{pod.Spec.NodeName} })
}

// Patience lets one pass of an owner, and one write of its status, serve several of the pods that start together. It shrinks
// as they get ready, so the last is reported at once, as is any change in a pod that was ready.
func Patience(was *corev1.Pod, starting int32) time.Duration {
	const eachStarting, longest = 20 * time.Millisecond, time.Second
	if Ready(was) {
		return 0
	}
	return min(time.Duration(starting-1)*eachStarting, longest)
}

// Claims returns the names of the PersistentVolumeClaims that a pod mounts.
func Claims(pod *corev1.Pod) []string {
	var names []string
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, pod.Name+"-"+v.Name)
		}
	}
	return names
}

// ByClaim returns a look-up of the pods that mount a claim, by namespace/name.
func ByClaim(store control.Store[*corev1.Pod]) func(claim string) []*corev1.Pod {
	return store.Index("claim", func(pod *corev1.Pod) []string {
		keys := Claims(pod)
		for i, name := range keys {
			keys[i] = pod.Namespace + "/" + name
		}
		return keys
	})
}

// RejectionPause returns how long to wait before replacing pods that fail as soon as they are made, as when
// a node turns them away. Each round of such failures doubles the pause, up to a minute.
func RejectionPause(owned []*corev1.Pod, replicas int32, now time.Time) time.Duration {
	const window, longest = 10 * time.Minute, time.Minute
	var failures int32
	var newest time.Time
	for _, pod := range owned {
		if created := pod.CreationTimestamp.Time; pod.Status.Phase == corev1.PodFailed && now.Sub(created) < window && !created.After(now) {
			failures++
			if created.After(newest) {
				newest = created
			}
		}
	}
	rounds := failures / max(replicas, 1)
	if rounds < 2 {
		return 0
	}
	return max(newest.Add(min(time.Second<<min(rounds-1, 6), longest)).Sub(now), 0)
}

// ReplacementPause is RejectionPause for a pod that must be deleted to be replaced, and so leaves no record.
func ReplacementPause(ended *corev1.Pod, now time.Time) time.Duration {
	const shortestLife = 10 * time.Second
	if wait := ended.CreationTimestamp.Add(shortestLife).Sub(now); 0 < wait && wait <= shortestLife {
		return wait
	}
	return 0
}
