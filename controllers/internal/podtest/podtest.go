// Package podtest makes the objects that tests of decisions need, and plays the part of the nodes.
package podtest

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/podinfo"
)

// Epoch is the present in tests that do not move the clock.
var Epoch = time.Date(2030, time.March, 1, 12, 0, 0, 0, time.UTC)

// Parse reads an object from YAML, and panics on a mistake.
func Parse[T any](format string, args ...any) *T {
	obj := new(T)
	if err := yaml.UnmarshalStrict(fmt.Appendf(nil, format, args...), obj); err != nil {
		panic(err)
	}
	return obj
}

// SetReady makes a pod run, and be ready or not since a time.
func SetReady(pod *corev1.Pod, ready bool, since time.Time) *corev1.Pod {
	status := corev1.ConditionFalse
	if ready {
		status = corev1.ConditionTrue
	}
	pod.Status.Phase = corev1.PodRunning
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: status, LastTransitionTime: metav1.NewTime(since)}}
	return pod
}

// Names returns the names of pods.
func Names(pods []*corev1.Pod) (names []string) {
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names
}

// A World holds pods as the API would.
type World struct {
	Pods []*corev1.Pod
	made int
}

// Create stores a pod, under a name that no other has.
func (w *World) Create(t *rapid.T, pod *corev1.Pod) {
	w.made++
	if pod.UID = types.UID(fmt.Sprint(w.made)); pod.Name == "" {
		pod.Name = fmt.Sprintf("%s%04d", pod.GenerateName, w.made)
	}
	if slices.Contains(Names(w.Pods), pod.Name) {
		t.Fatalf("pod %s was created twice", pod.Name)
	}
	pod.Status.Phase = corev1.PodPending
	w.Pods = append(w.Pods, pod)
}

// Delete marks pods as terminating.
func (w *World) Delete(pods ...*corev1.Pod) {
	for _, pod := range pods {
		pod.DeletionTimestamp = &metav1.Time{Time: Epoch}
	}
}

// Pick returns any pod, and skips the step if there is none.
func (w *World) Pick(t *rapid.T) *corev1.Pod {
	if len(w.Pods) == 0 {
		t.Skip("no pods")
	}
	return w.Pods[rapid.IntRange(0, len(w.Pods)-1).Draw(t, "pod")]
}

// Advance takes a pod a step on: a new one turns ready, and a deleted one stops and, finalizers allowing, goes.
func (w *World) Advance(pod *corev1.Pod) {
	ended := podinfo.Ended(pod)
	switch {
	case pod.DeletionTimestamp != nil && len(pod.Finalizers) == 0:
		w.Pods = slices.DeleteFunc(w.Pods, func(other *corev1.Pod) bool { return other == pod })
	case ended:
	case pod.DeletionTimestamp != nil:
		pod.Status.Phase = corev1.PodFailed
	default:
		SetReady(pod, true, Epoch.Add(-time.Hour))
	}
}

// AdvanceAll takes every pod a step on.
func (w *World) AdvanceAll() {
	for _, pod := range slices.Clone(w.Pods) {
		w.Advance(pod)
	}
}
