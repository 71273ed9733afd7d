package podspec

import (
	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"wherry.dev/wherry/nodeagent/engine"
)

// The kernel's bounds on CPU settings.
const (
	leastShares = 2
	mostShares  = 262144
	leastQuota  = 1000
	// mostMilliCPU is beyond any host, and keeps a quota within what the kernel accepts.
	mostMilliCPU = 100_000_000
)

// Resources returns the cgroup settings for a container's requests and limits.
func Resources(r corev1.ResourceRequirements) engine.Resources {
	out := engine.Resources{
		CPUShares:   min(max(min(r.Requests.Cpu().MilliValue(), mostMilliCPU)*1024/1000, leastShares), mostShares),
		MemoryBytes: r.Limits.Memory().Value(),
	}
	if limit := r.Limits.Cpu(); !limit.IsZero() {
		out.CPUQuota = max(min(limit.MilliValue(), mostMilliCPU)*engine.CPUPeriod/1000, leastQuota)
	}
	return out
}

// Requests is what the pod needs of its node.
func Requests(pod *corev1.Pod) corev1.ResourceList {
	return resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
}

// QOS returns the pod's quality-of-service class.
func QOS(pod *corev1.Pod) corev1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	some, guaranteed := resourcehelper.IsPodLevelRequestsSet(pod), true
	for c := range Containers(pod) {
		if c.Role == Ephemeral {
			continue
		}
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			request, limit := c.Resources.Requests[name], c.Resources.Limits[name]
			some = some || !request.IsZero() || !limit.IsZero()
			guaranteed = guaranteed && !limit.IsZero() && limit.Equal(request)
		}
	}
	switch {
	case !some:
		return corev1.PodQOSBestEffort
	case guaranteed:
		return corev1.PodQOSGuaranteed
	}
	return corev1.PodQOSBurstable
}

// SandboxOOMScoreAdj spares the sandbox, whose death frees nothing and ends the whole pod.
const SandboxOOMScoreAdj = -998

// OOMScoreAdj makes the kernel kill first the containers that requested least.
func OOMScoreAdj(pod *corev1.Pod, c *corev1.Container, hostMemory int64) int {
	switch qos := QOS(pod); {
	case qos == corev1.PodQOSGuaranteed || Critical(pod):
		return -997
	case qos == corev1.PodQOSBestEffort:
		return 1000
	}
	share := int(1000 * c.Resources.Requests.Memory().AsApproximateFloat64() / float64(max(hostMemory, 1)))
	return min(max(1000-share, 3), 999)
}

// Limit returns the most that the pod's containers may use together, if each of them has a limit.
func Limit(pod *corev1.Pod, name corev1.ResourceName) (int64, bool) {
	for c := range Containers(pod) {
		if limit := c.Resources.Limits[name]; c.Role != Ephemeral && limit.IsZero() {
			return 0, false
		}
	}
	limit := resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})[name]
	return limit.Value(), !limit.IsZero()
}
