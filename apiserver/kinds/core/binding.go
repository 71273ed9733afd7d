package core

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/util/dryrun"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
)

func created() *metav1.Status {
	return &metav1.Status{Status: metav1.StatusSuccess, Code: http.StatusCreated}
}

func addBinding(v *registry.Version, pods *registry.Store[*corev1.Pod]) {
	for _, path := range []string{"pods/binding", "bindings"} {
		registry.AddAction(v, registry.Action[*corev1.Binding]{
			Path: path,
			Validate: func(f check.Field, binding *corev1.Binding) {
				f.At("target", "kind").Enum(binding.Target.Kind, "", "Node")
				f.At("target", "name").Required(binding.Target.Name, check.Subdomain)
				f.At("metadata", "annotations").Annotations(binding.Annotations)
			},
			Do: func(ctx context.Context, binding *corev1.Binding, options *metav1.CreateOptions) (runtime.Object, error) {
				_, err := pods.Rewrite(ctx, binding.Name, dryrun.IsDryRun(options.DryRun), func(pod *corev1.Pod) error {
					if err := bind(pod, binding); err != nil {
						return apierrors.NewConflict(corev1.Resource("pods/binding"), pod.Name, err)
					}
					return nil
				})
				return created(), err
			},
		})
	}
}

func bind(pod *corev1.Pod, binding *corev1.Binding) error {
	switch {
	case binding.UID != "" && binding.UID != pod.UID, binding.ResourceVersion != "" && binding.ResourceVersion != pod.ResourceVersion:
		return errors.New("the pod is not the one that the binding was made for")
	case pod.DeletionTimestamp != nil:
		return fmt.Errorf("pod %s is being deleted, cannot be assigned to a host", pod.Name)
	case pod.Spec.NodeName != "":
		return fmt.Errorf("pod %s is already assigned to node %q", pod.Name, pod.Spec.NodeName)
	case len(pod.Spec.SchedulingGates) > 0:
		return fmt.Errorf("pod %s has non-empty .spec.schedulingGates", pod.Name)
	}
	pod.Spec.NodeName = binding.Target.Name
	pod.Status.NominatedNodeName = ""
	for key, value := range binding.Annotations {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
	}
	setPodCondition(pod, corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionTrue})
	return nil
}
