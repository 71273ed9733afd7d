package compose

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

func TestAServiceWithoutAHealthCheckMustKeepRunningToBeReady(t *testing.T) {
	deployment := &appsv1.Deployment{Spec: appsv1.DeploymentSpec{Replicas: new(int32(1))}, Status: appsv1.DeploymentStatus{Replicas: 1, UpdatedReplicas: 1}}
	seen, began := sightings{}, time.Now()
	for _, step := range []struct {
		after    time.Duration
		restarts int32
		want     stage
	}{{0, 0, started}, {steadyAfter / 2, 0, started}, {steadyAfter, 1, started}, {2 * steadyAfter, 1, ready}} {
		pod := corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{}}}, Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
			{Ready: true, RestartCount: step.restarts, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
		}}}
		if got, err := seen.progress(deployment, []corev1.Pod{pod}, began.Add(step.after)); got != step.want || err != nil {
			t.Errorf("after %v and %d restarts: got stage %v and %v, want stage %v", step.after, step.restarts, got, err, step.want)
		}
	}
}
