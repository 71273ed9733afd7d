package pods

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"
)

// Tolerates reports whether any of the tolerations covers a taint.
func Tolerates(tolerations []corev1.Toleration, taint corev1.Taint) bool {
	return corev1helpers.TolerationsTolerateTaint(klog.Logger{}, tolerations, &taint, true)
}

// Untolerated returns a taint of a node that has one of the effects and is not tolerated, or nil.
func Untolerated(tolerations []corev1.Toleration, node *corev1.Node, effects ...corev1.TaintEffect) *corev1.Taint {
	for i, taint := range node.Spec.Taints {
		if slices.Contains(effects, taint.Effect) && !Tolerates(tolerations, taint) {
			return &node.Spec.Taints[i]
		}
	}
	return nil
}
