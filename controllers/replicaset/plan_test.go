package replicaset

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/controllers/internal/podtest"
)

func pod(name, node string, ready bool, age time.Duration) *corev1.Pod {
	p := podtest.Parse[corev1.Pod]("{metadata: {name: %s}, spec: {nodeName: '%s'}}", name, node)
	p.CreationTimestamp.Time = podtest.Epoch.Add(-age)
	return podtest.SetReady(p, ready, p.CreationTimestamp.Time)
}

func TestScaleDownTakesTheLeastMissedFirst(t *testing.T) {
	cheap := pod("cheap", "c", true, 9*time.Hour)
	cheap.Annotations = map[string]string{corev1.PodDeletionCost: "-1"}
	owned := []*corev1.Pod{
		pod("oldest", "a", true, 8*time.Hour), pod("doubled", "a", true, 7*time.Hour), pod("younger", "b", true, time.Hour), cheap,
		pod("on-trial", "d", true, time.Second), pod("unready", "e", false, 9*time.Hour), pod("unplaced", "", false, 9*time.Hour),
	}
	got := decide(podtest.Parse[appsv1.ReplicaSet]("spec: {replicas: 1, minReadySeconds: 5}"), owned, podtest.Epoch)
	if diff := cmp.Diff([]string{"unplaced", "unready", "on-trial", "cheap", "doubled", "younger"}, podtest.Names(got.Delete)); diff != "" {
		t.Errorf("deleted (-want +got):\n%s", diff)
	}
}

func TestPodsThatFailAtOnceAreReplacedEverMoreSlowly(t *testing.T) {
	rs := podtest.Parse[appsv1.ReplicaSet]("spec: {replicas: 1}")
	var owned []*corev1.Pod
	for _, want := range []plan{{Create: 1}, {RecheckIn: 2 * time.Second}, {RecheckIn: 4 * time.Second}} {
		failed := pod("failed", "a", false, 0)
		failed.Status.Phase = corev1.PodFailed
		owned = append(owned, failed)
		if diff := cmp.Diff(want, decide(rs, owned, podtest.Epoch)); diff != "" {
			t.Errorf("after %d failures (-want +got):\n%s", len(owned), diff)
		}
	}
	if got := decide(rs, owned, podtest.Epoch.Add(time.Minute)); got.Create != 1 {
		t.Errorf("after the pause: got %+v, want one pod", got)
	}
}

func TestNewsOfTheLastStartingPodDoesNotWait(t *testing.T) {
	for ready, waits := range map[int32]bool{0: true, 48: true, 49: false} {
		rs := &appsv1.ReplicaSet{Status: appsv1.ReplicaSetStatus{Replicas: 50, ReadyReplicas: ready}}
		if got := patience(rs, &corev1.Pod{}); (got > 0) != waits {
			t.Errorf("with %d of 50 ready, news waits %v", ready, got)
		}
	}
}
