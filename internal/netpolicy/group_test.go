package netpolicy

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestAnInitContainerThatEndsOpensNoPort(t *testing.T) {
	with := func(name string, number int32) []corev1.ContainerPort {
		return []corev1.ContainerPort{{Name: name, Protocol: corev1.ProtocolTCP, ContainerPort: number}}
	}
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		InitContainers: []corev1.Container{{Ports: with("init", 1)}, {Ports: with("sidecar", 2), RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}},
		Containers:     []corev1.Container{{Ports: with("main", 3)}},
	}}
	for name, want := range map[string]int32{"init": 0, "sidecar": 2, "main": 3} {
		if got := (NamedPort{name, corev1.ProtocolTCP}).In(pod); got != want {
			t.Errorf("the port %s is %d, want %d", name, got, want)
		}
	}
}
