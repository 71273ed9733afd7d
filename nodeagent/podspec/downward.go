package podspec

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Field returns a field of the pod for the downward API. Addresses are not among them: see Env.
func Field(pod *corev1.Pod, path string) (string, error) {
	if name, subscript, ok := strings.Cut(path, "['"); ok && strings.HasSuffix(subscript, "']") {
		key := strings.TrimSuffix(subscript, "']")
		switch name {
		case "metadata.labels":
			return pod.Labels[key], nil
		case "metadata.annotations":
			return pod.Annotations[key], nil
		}
	}
	switch path {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return quotedLines(pod.Labels), nil
	case "metadata.annotations":
		return quotedLines(pod.Annotations), nil
	case "spec.nodeName":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	}
	return "", fmt.Errorf("fieldRef.fieldPath %q is not supported", path)
}

func quotedLines(m map[string]string) string {
	var lines []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		lines = append(lines, key+"="+strconv.Quote(m[key]))
	}
	return strings.Join(lines, "\n")
}

// ResourceField returns a request or limit in units of its divisor, rounded up. A container with no limit
// may use all that the node has to allocate, so that stands in.
func ResourceField(pod *corev1.Pod, container string, ref *corev1.ResourceFieldSelector, allocatable corev1.ResourceList) (string, error) {
	c, ok := Find(pod, cmp.Or(ref.ContainerName, container))
	if !ok {
		return "", fmt.Errorf("resourceFieldRef.containerName: the pod has no container %q", ref.ContainerName)
	}
	list, after, _ := strings.Cut(ref.Resource, ".")
	name := corev1.ResourceName(after)
	amount := c.Resources.Requests[name]
	switch list {
	case "requests":
	case "limits":
		if amount = c.Resources.Limits[name]; amount.IsZero() {
			amount = allocatable[name]
		}
	default:
		return "", fmt.Errorf("resourceFieldRef.resource %q is not supported", ref.Resource)
	}
	value, divisor := amount.Value(), cmp.Or(ref.Divisor.Value(), 1)
	if name == corev1.ResourceCPU {
		value, divisor = amount.MilliValue(), cmp.Or(ref.Divisor.MilliValue(), 1000)
	}
	whole := value / divisor
	if value%divisor != 0 {
		whole++
	}
	return strconv.FormatInt(whole, 10), nil
}
