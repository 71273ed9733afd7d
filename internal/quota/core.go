package quota

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	quotav1 "k8s.io/apiserver/pkg/quota/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/podinfo"
)

const (
	requestsPrefix = "requests."
	limitsPrefix   = "limits."
	classInfix     = ".storageclass.storage.k8s.io/"
)

func tracksPod(name corev1.ResourceName) bool {
	text := string(name)
	return !tracksClaim(name) && (strings.HasPrefix(text, requestsPrefix) || strings.HasPrefix(text, limitsPrefix) ||
		strings.HasPrefix(text, corev1.ResourceHugePagesPrefix) ||
		slices.Contains([]corev1.ResourceName{corev1.ResourcePods, corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage}, name))
}

func podUsage(item runtime.Object) corev1.ResourceList {
	pod, usage := item.(*corev1.Pod), corev1.ResourceList{}
	if podinfo.Ended(pod) {
		return usage
	}
	usage[corev1.ResourcePods] = number(1)
	options := resourcehelper.PodResourcesOptions{UseStatusResources: true}
	for name, amount := range resourcehelper.PodRequests(pod, options) {
		if usage[requestsPrefix+name] = amount; !strings.Contains(string(name), "/") {
			usage[name] = amount
		}
	}
	for name, amount := range resourcehelper.PodLimits(pod, options) {
		usage[limitsPrefix+name] = amount
	}
	return usage
}

// Constraints refuses a pod that leaves out a CPU or memory figure which a quota limits: it would count for nothing.
func (Evaluator) Constraints(limited []corev1.ResourceName, item runtime.Object) error {
	pod, ok := item.(*corev1.Pod)
	if !ok {
		return nil
	}
	var missing []string
	for _, name := range slices.Sorted(slices.Values(limited)) {
		bare, isLimit := strings.CutPrefix(strings.TrimPrefix(string(name), requestsPrefix), limitsPrefix)
		sets := func(r corev1.ResourceRequirements) bool {
			_, requested := r.Requests[corev1.ResourceName(bare)]
			_, capped := r.Limits[corev1.ResourceName(bare)]
			return (isLimit && capped) || (!isLimit && requested)
		}
		if (bare != "cpu" && bare != "memory") || sets(ptr.Deref(pod.Spec.Resources, corev1.ResourceRequirements{})) {
			continue
		}
		var containers []string
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			if !sets(c.Resources) {
				containers = append(containers, c.Name)
			}
		}
		if len(containers) > 0 {
			missing = append(missing, fmt.Sprintf("%s for: %s", name, strings.Join(containers, ",")))
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("must specify %s", strings.Join(missing, "; "))
	}
	return nil
}

func podInScope(scope corev1.ScopedResourceSelectorRequirement, item runtime.Object) (bool, error) {
	pod := item.(*corev1.Pod)
	switch scope.ScopeName {
	case corev1.ResourceQuotaScopeTerminating, corev1.ResourceQuotaScopeNotTerminating:
		return (pod.Spec.ActiveDeadlineSeconds != nil) == (scope.ScopeName == corev1.ResourceQuotaScopeTerminating), nil
	case corev1.ResourceQuotaScopeBestEffort, corev1.ResourceQuotaScopeNotBestEffort:
		return (pod.Status.QOSClass == corev1.PodQOSBestEffort) == (scope.ScopeName == corev1.ResourceQuotaScopeBestEffort), nil
	case corev1.ResourceQuotaScopePriorityClass:
		return selects(scope, pod.Spec.PriorityClassName), nil
	case corev1.ResourceQuotaScopeCrossNamespacePodAffinity:
		return crossesNamespaces(ptr.Deref(pod.Spec.Affinity, corev1.Affinity{})), nil
	}
	return false, nil
}

func crossesNamespaces(affinity corev1.Affinity) bool {
	with, against := ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}), ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{})
	terms := slices.Concat(with.RequiredDuringSchedulingIgnoredDuringExecution, against.RequiredDuringSchedulingIgnoredDuringExecution)
	for _, weighted := range slices.Concat(with.PreferredDuringSchedulingIgnoredDuringExecution, against.PreferredDuringSchedulingIgnoredDuringExecution) {
		terms = append(terms, weighted.PodAffinityTerm)
	}
	return slices.ContainsFunc(terms, func(t corev1.PodAffinityTerm) bool { return len(t.Namespaces) > 0 || t.NamespaceSelector != nil })
}

func tracksService(name corev1.ResourceName) bool {
	return name == corev1.ResourceServicesNodePorts || name == corev1.ResourceServicesLoadBalancers
}

func serviceUsage(item runtime.Object) corev1.ResourceList {
	spec := item.(*corev1.Service).Spec
	balancers, nodePorts := 0, 0
	if spec.Type == corev1.ServiceTypeLoadBalancer {
		balancers = 1
	}
	for _, port := range spec.Ports {
		if spec.Type == corev1.ServiceTypeNodePort || (balancers > 0 && (port.NodePort != 0 || ptr.Deref(spec.AllocateLoadBalancerNodePorts, true))) {
			nodePorts++
		}
	}
	return corev1.ResourceList{corev1.ResourceServicesLoadBalancers: number(balancers), corev1.ResourceServicesNodePorts: number(nodePorts)}
}

func tracksClaim(name corev1.ResourceName) bool {
	return name == corev1.ResourceRequestsStorage || strings.Contains(string(name), classInfix)
}

func claimUsage(item runtime.Object) corev1.ResourceList {
	claim := item.(*corev1.PersistentVolumeClaim)
	larger := quotav1.Max(claim.Spec.Resources.Requests, claim.Status.AllocatedResources)
	usage := corev1.ResourceList{corev1.ResourceRequestsStorage: *larger.Storage()}
	if class := volumehelper.GetPersistentVolumeClaimClass(claim); class != "" {
		prefix := corev1.ResourceName(class + classInfix)
		usage[prefix+corev1.ResourceRequestsStorage], usage[prefix+corev1.ResourcePersistentVolumeClaims] = *larger.Storage(), number(1)
	}
	return usage
}

func claimInScope(scope corev1.ScopedResourceSelectorRequirement, item runtime.Object) (bool, error) {
	name := ptr.Deref(item.(*corev1.PersistentVolumeClaim).Spec.VolumeAttributesClassName, "")
	return scope.ScopeName == corev1.ResourceQuotaScopeVolumeAttributesClass && selects(scope, name), nil
}
