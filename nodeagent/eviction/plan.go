package eviction

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/podspec"
)

// leastGain is the least that evicting a pod must free. The host has other users, and a shortage that they
// cause is not mended by stopping every small pod in turn.
const leastGain = 16 << 20

// A candidate is a pod and its use of the resource that is short.
type candidate struct {
	pod      *corev1.Pod
	resource corev1.ResourceName
	used     int64
}

func (c candidate) excess() int64 {
	request := podspec.Requests(c.pod)[c.resource]
	return c.used - request.Value()
}

func (c candidate) message() string {
	request := podspec.Requests(c.pod)[c.resource]
	return fmt.Sprintf("%s%s. The pod was using %dMi, and its request is %s.", pods.NodePressurePrefix, c.resource, c.used>>20, &request)
}

// choose picks, among pods that use more than they requested, the one of lowest priority and then greatest excess.
func choose(candidates []candidate) (candidate, bool) {
	candidates = slices.DeleteFunc(slices.Clone(candidates), func(c candidate) bool {
		return podspec.Critical(c.pod) || c.excess() <= 0 || c.used < leastGain
	})
	if len(candidates) == 0 {
		return candidate{}, false
	}
	return slices.MinFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(ptr.Deref(a.pod.Spec.Priority, 0), ptr.Deref(b.pod.Spec.Priority, 0)), cmp.Compare(b.excess(), a.excess()))
	}), true
}

// storage is the disk that a pod takes, in bytes: each container's writable layer and log, and each emptyDir.
type storage struct {
	containers, volumes map[string]int64
	// files is /etc/hosts, termination messages and the like, which containers can write to as well.
	files int64
}

func (s storage) total() int64 {
	sum := s.files
	for _, sizes := range []map[string]int64{s.containers, s.volumes} {
		for _, size := range sizes {
			sum += size
		}
	}
	return sum
}

func limitsStorage(pod *corev1.Pod) bool {
	for c := range podspec.Containers(pod) {
		if !c.Resources.Limits.StorageEphemeral().IsZero() {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil && v.EmptyDir.Medium != corev1.StorageMediumMemory
	})
}

// overLimit says which of its own limits a pod has exceeded, if any.
func overLimit(pod *corev1.Pod, used storage) string {
	exceeds := func(used int64, limit *resource.Quantity) bool {
		return limit != nil && limit.Sign() > 0 && used > limit.Value()
	}
	for _, v := range pod.Spec.Volumes {
		if v.EmptyDir != nil && exceeds(used.volumes[v.Name], v.EmptyDir.SizeLimit) {
			return fmt.Sprintf("Usage of EmptyDir volume %q exceeds the limit %q.", v.Name, new(*v.EmptyDir.SizeLimit))
		}
	}
	for c := range podspec.Containers(pod) {
		if limit := c.Resources.Limits.StorageEphemeral(); exceeds(used.containers[c.Name], limit) {
			return fmt.Sprintf("Container %s exceeded its local ephemeral storage limit %q.", c.Name, limit)
		}
	}
	if limit, ok := podspec.Limit(pod, corev1.ResourceEphemeralStorage); ok && used.total() > limit {
		return fmt.Sprintf("Pod ephemeral local storage usage exceeds the total limit of containers %s.", resource.NewQuantity(limit, resource.BinarySI))
	}
	return ""
}
