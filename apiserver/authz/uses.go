package authz

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"wherry.dev/wherry/apiserver/kinds/podspec"
)

// podUses is all that the authorizer keeps of a pod.
type podUses struct {
	metav1.ObjectMeta
	node string
	keys []string
}

func toUses(obj any) (any, error) {
	pod, ok := obj.(*corev1.Pod)
	if !ok {
		return obj, nil
	}
	return &podUses{
		Namespace: pod.Namespace, Name: pod.Name, ResourceVersion: pod.ResourceVersion,
		node: pod.Spec.NodeName, keys: useKeys(pod),
	}, nil
}

func useKey(node, resource, namespace, name string) string {
	return node + "/" + resource + "/" + namespace + "/" + name
}

// useKeys names the other objects that a pod's node needs in order to run it.
func useKeys(pod *corev1.Pod) []string {
	if pod.Spec.NodeName == "" {
		return nil
	}
	var keys []string
	use := func(resource, name string) {
		keys = append(keys, useKey(pod.Spec.NodeName, resource, pod.Namespace, name))
	}
	use("serviceaccounts", pod.Spec.ServiceAccountName)
	for _, secret := range pod.Spec.ImagePullSecrets {
		use("secrets", secret.Name)
	}
	for c := range podspec.Containers(&pod.Spec) {
		environmentUses(c, use)
	}
	for i := range pod.Spec.Volumes {
		volumeUses(pod, &pod.Spec.Volumes[i], use)
	}
	return keys
}

func environmentUses(c *corev1.Container, use func(resource, name string)) {
	for _, from := range c.EnvFrom {
		if from.SecretRef != nil {
			use("secrets", from.SecretRef.Name)
		}
		if from.ConfigMapRef != nil {
			use("configmaps", from.ConfigMapRef.Name)
		}
	}
	for _, env := range c.Env {
		switch from := env.ValueFrom; {
		case from == nil:
		case from.SecretKeyRef != nil:
			use("secrets", from.SecretKeyRef.Name)
		case from.ConfigMapKeyRef != nil:
			use("configmaps", from.ConfigMapKeyRef.Name)
		}
	}
}

func volumeUses(pod *corev1.Pod, v *corev1.Volume, use func(resource, name string)) {
	switch {
	case v.Secret != nil:
		use("secrets", v.Secret.SecretName)
	case v.ConfigMap != nil:
		use("configmaps", v.ConfigMap.Name)
	case v.PersistentVolumeClaim != nil:
		use("persistentvolumeclaims", v.PersistentVolumeClaim.ClaimName)
	case v.Ephemeral != nil:
		use("persistentvolumeclaims", ephemeral.VolumeClaimName(pod, v))
	case v.Projected != nil:
		for _, source := range v.Projected.Sources {
			if source.Secret != nil {
				use("secrets", source.Secret.Name)
			}
			if source.ConfigMap != nil {
				use("configmaps", source.ConfigMap.Name)
			}
		}
	}
}
