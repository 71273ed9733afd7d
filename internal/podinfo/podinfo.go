// Package podinfo answers the questions about a pod on which the server, controllers and agent must agree.
package podinfo

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Ended reports whether a pod has reached a phase that it never leaves.
func Ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// IsSidecar reports whether an init container runs for as long as its pod.
func IsSidecar(c *corev1.Container) bool {
	return c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// Lasting returns a pod's main containers, and then its sidecars.
func Lasting(pod *corev1.Pod) []corev1.Container {
	lasting := slices.Clip(pod.Spec.Containers)
	for _, c := range pod.Spec.InitContainers {
		if IsSidecar(&c) {
			lasting = append(lasting, c)
		}
	}
	return lasting
}

// NamedPort returns the number of a port of a lasting container, or zero.
func NamedPort(pod *corev1.Pod, name string, protocol corev1.Protocol) int32 {
	for _, c := range Lasting(pod) {
		for _, port := range c.Ports {
			if port.Name == name && port.Protocol == protocol {
				return port.ContainerPort
			}
		}
	}
	return 0
}
