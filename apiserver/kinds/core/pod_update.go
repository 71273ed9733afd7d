package core

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
)

// validatePodUpdate allows the few changes that a node can apply to a pod that exists. It takes each
// allowed change into a copy of the old spec; whatever still differs is forbidden.
func validatePodUpdate(f check.Field, pod, old *corev1.Pod) {
	f = f.At("spec")
	spec, allowed := &pod.Spec, old.Spec.DeepCopy()
	if len(spec.Containers) != len(allowed.Containers) {
		f.At("containers").Forbidden("pod updates may not add or remove containers")
		return
	}
	if len(spec.InitContainers) != len(allowed.InitContainers) {
		f.At("initContainers").Forbidden("pod updates may not add or remove containers")
		return
	}
	eachPair(allowed, spec, func(into, from *corev1.Container) { into.Image = from.Image })

	if before, now := allowed.ActiveDeadlineSeconds, spec.ActiveDeadlineSeconds; before != nil {
		f.At("activeDeadlineSeconds").Want(now != nil && *now <= *before, now, "must be less than or equal to previous value")
	}
	allowed.ActiveDeadlineSeconds = spec.ActiveDeadlineSeconds

	for _, before := range allowed.Tolerations {
		kept := slices.ContainsFunc(spec.Tolerations, func(now corev1.Toleration) bool { return now.MatchToleration(&before) })
		f.At("tolerations").Forbid(!kept, "existing toleration can not be modified except its tolerationSeconds")
	}
	allowed.Tolerations = spec.Tolerations

	f.At("schedulingGates").Each(spec.SchedulingGates, func(f check.Field, gate *corev1.PodSchedulingGate) {
		f.At("name").Forbid(!slices.Contains(allowed.SchedulingGates, *gate), "only deletion is allowed, but found new scheduling gate '"+gate.Name+"'")
	})
	if len(allowed.SchedulingGates) > 0 {
		allowNarrowerPlacement(f, allowed, spec)
	}
	allowed.SchedulingGates = spec.SchedulingGates

	f.Forbid(!equality.Semantic.DeepEqual(allowed, spec), "pod updates may not change fields other than `spec.containers[*].image`, "+
		"`spec.initContainers[*].image`, `spec.activeDeadlineSeconds`, `spec.tolerations` (only additions) and `spec.schedulingGates` (only removals)")
}

// allowNarrowerPlacement lets whoever holds a scheduling gate restrict where the pod may run.
func allowNarrowerPlacement(f check.Field, allowed, spec *corev1.PodSpec) {
	for key, value := range allowed.NodeSelector {
		now, kept := spec.NodeSelector[key]
		f.At("nodeSelector").Want(kept && now == value, spec.NodeSelector, "only additions to spec.nodeSelector are allowed (no mutations or deletions)")
	}
	allowed.NodeSelector = spec.NodeSelector
	if spec.Affinity == nil {
		return
	}
	before, now := requiredNodeTerms(allowed), requiredNodeTerms(spec)
	f = f.At("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")
	if len(before) > 0 && f.Want(len(now) == len(before), now, "terms can be neither added nor removed") {
		for i, term := range now {
			f.Index(i).Want(hasPrefix(term.MatchExpressions, before[i].MatchExpressions) && hasPrefix(term.MatchFields, before[i].MatchFields), term, "only additions are allowed")
		}
	}
	registry.DefaultPtr(&allowed.Affinity, corev1.Affinity{})
	allowed.Affinity.NodeAffinity = spec.Affinity.NodeAffinity
}

func requiredNodeTerms(spec *corev1.PodSpec) []corev1.NodeSelectorTerm {
	if a := spec.Affinity; a != nil && a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		return a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	}
	return nil
}

func hasPrefix[T any](list, prefix []T) bool {
	return len(list) >= len(prefix) && equality.Semantic.DeepEqual(list[:len(prefix)], prefix)
}

// eachPair visits the containers and init containers that two specs have at the same position.
func eachPair(a, b *corev1.PodSpec, visit func(a, b *corev1.Container)) {
	for i := range min(len(a.Containers), len(b.Containers)) {
		visit(&a.Containers[i], &b.Containers[i])
	}
	for i := range min(len(a.InitContainers), len(b.InitContainers)) {
		visit(&a.InitContainers[i], &b.InitContainers[i])
	}
}

func takePodStatus(into, from *corev1.Pod) {
	class := into.Status.QOSClass
	registry.TakeStatus(into, from)
	registry.Default(&into.Status.QOSClass, class)
}

func validatePodStatus(f check.Field, pod, old *corev1.Pod) {
	f = f.At("status")
	f.At("qosClass").Immutable(pod.Status.QOSClass, old.Status.QOSClass)
	f.At("nominatedNodeName").Optional(pod.Status.NominatedNodeName, check.Subdomain)
	f.At("podIPs").Each(pod.Status.PodIPs, func(f check.Field, ip *corev1.PodIP) { f.IP(ip.IP) })
	f.At("hostIPs").Each(pod.Status.HostIPs, func(f check.Field, ip *corev1.HostIP) { f.IP(ip.IP) })
	f.At("conditions").Each(pod.Status.Conditions, func(f check.Field, c *corev1.PodCondition) {
		f.At("type").Is(string(c.Type), check.LabelKey)
	})
}

func takeResources(into, from *corev1.Pod) {
	into.Spec.Resources = from.Spec.Resources
	sent := map[string]*corev1.Container{}
	for c := range podspec.Containers(&from.Spec) {
		sent[c.Name] = c
	}
	for c := range podspec.Containers(&into.Spec) {
		if resized := sent[c.Name]; resized != nil {
			c.Resources, c.ResizePolicy = resized.Resources, resized.ResizePolicy
		}
	}
}

func validateResize(f check.Field, pod, old *corev1.Pod) {
	f = f.At("spec")
	podspec.Validate(f, &pod.Spec)
	f.Want(podspec.QOSClass(&pod.Spec) == old.Status.QOSClass, old.Status.QOSClass, "Pod QOS Class may not change as a result of resizing")
	eachPair(&pod.Spec, &old.Spec, func(now, before *corev1.Container) {
		for _, lists := range [][2]corev1.ResourceList{{now.Resources.Requests, before.Resources.Requests}, {now.Resources.Limits, before.Resources.Limits}} {
			for name := range lists[1] {
				_, kept := lists[0][name]
				f.Forbid(!kept, "requests and limits cannot be removed")
			}
			f.Forbid(!equality.Semantic.DeepEqual(fixedResources(lists[0]), fixedResources(lists[1])), "only cpu and memory resources are mutable")
		}
	})
}

func fixedResources(list corev1.ResourceList) corev1.ResourceList {
	list = maps.Clone(list)
	delete(list, corev1.ResourceCPU)
	delete(list, corev1.ResourceMemory)
	return list
}

func takeEphemeralContainers(into, from *corev1.Pod) {
	into.Spec.EphemeralContainers = from.Spec.EphemeralContainers
}

func validateEphemeralUpdate(f check.Field, pod, old *corev1.Pod) {
	podspec.Validate(f.At("spec"), &pod.Spec)
	for _, before := range old.Spec.EphemeralContainers {
		kept := slices.ContainsFunc(pod.Spec.EphemeralContainers, func(now corev1.EphemeralContainer) bool { return equality.Semantic.DeepEqual(now, before) })
		f.At("spec", "ephemeralContainers").Forbid(!kept, "existing ephemeral container \""+before.Name+"\" may not be changed or removed")
	}
}
