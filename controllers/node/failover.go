package node

import (
	"context"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

// failOver deletes the stateless pods of a dead node, so that they are replaced.
func (l *lifecycle) failOver(ctx context.Context, node *corev1.Node) error {
	movable := pods.Filter(l.onNode(node.Name), func(pod *corev1.Pod) bool {
		set := controllerIn(l.replicaSets, pod)
		return pods.Active(pod) && set != nil && isStateless(pod, set, controllerIn(l.deployments, set))
	})
	return control.Each(movable, func(pod *corev1.Pod) error {
		l.events.Eventf(pod, corev1.EventTypeWarning, "NodeDead", "Replacing the pod, which keeps no state, since node %s does not answer", node.Name)
		return pods.Disrupt(ctx, l.m, pod, "DeletionByTaintManager", "The node does not answer")
	})
}

func controllerIn[T control.Object](store control.Store[T], child metav1.Object) (none T) {
	if ref := metav1.GetControllerOf(child); ref != nil {
		if owner := store.Get(child.GetNamespace(), ref.Name); owner != none && owner.GetUID() == ref.UID {
			return owner
		}
	}
	return none
}

// isStateless reports whether it does no harm if a pod runs twice, as it would on a node that is only cut off.
// A rolling update does the same to it.
func isStateless(pod *corev1.Pod, set *appsv1.ReplicaSet, deployment *appsv1.Deployment) bool {
	unreachable := corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoExecute}
	return deployment != nil && deployment.Spec.Strategy.Type == appsv1.RollingUpdateDeploymentStrategyType &&
		// Every pod has the default toleration. One in the template is its author's wish.
		!pods.Tolerates(set.Spec.Template.Spec.Tolerations, unreachable) &&
		!slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.EmptyDir == nil && v.ConfigMap == nil && v.Secret == nil && v.DownwardAPI == nil && v.Projected == nil
		})
}
