package podspec

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"wherry.dev/wherry/apiserver/check"
)

func isHugePages(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix)
}

// isExtended reports whether a resource is one that Kubernetes knows nothing about but its count.
func isExtended(name corev1.ResourceName) bool {
	return strings.Contains(string(name), "/") && !strings.Contains(string(name), corev1.ResourceDefaultNamespacePrefix)
}

// ContainerResourceName is the format of the resources that a container can ask for.
func ContainerResourceName(text string) []string {
	name := corev1.ResourceName(text)
	standard := name == corev1.ResourceCPU || name == corev1.ResourceMemory || name == corev1.ResourceEphemeralStorage || isHugePages(name)
	if !standard && !strings.Contains(text, "/") {
		return append(check.LabelKey(text), "must be a standard resource for containers")
	}
	return check.LabelKey(text)
}

// ValidateResourceList checks the names and amounts of resources.
func ValidateResourceList(f check.Field, list corev1.ResourceList, names check.Format) {
	for name, amount := range list {
		f := f.Key(string(name))
		f.Is(string(name), names)
		f.NonNegativeQuantity(amount)
		f.Want(!isExtended(name) || amount.MilliValue()%1000 == 0, amount.String(), "must be an integer")
	}
}

// ValidateResources checks the requests and limits of a container or a pod.
func ValidateResources(f check.Field, resources *corev1.ResourceRequirements) {
	ValidateResourceList(f.At("limits"), resources.Limits, ContainerResourceName)
	ValidateResourceList(f.At("requests"), resources.Requests, ContainerResourceName)
	for name, request := range resources.Requests {
		limit, limited := resources.Limits[name]
		exact := isExtended(name) || isHugePages(name)
		switch {
		case exact && !limited:
			f.At("limits").Missing("Limit must be set for non overcommitable resources")
		case exact:
			f.At("requests").Want(request.Cmp(limit) == 0, request.String(), fmt.Sprintf("must be equal to %s limit of %s", name, &limit))
		case limited:
			f.At("requests").Want(request.Cmp(limit) <= 0, request.String(), fmt.Sprintf("must be less than or equal to %s limit of %s", name, &limit))
		}
	}
}

func validatePodResources(f check.Field, spec *corev1.PodSpec) {
	ValidateResources(f, spec.Resources)
	needed := resourcehelper.AggregateContainerRequests(&corev1.Pod{Spec: *spec}, resourcehelper.PodResourcesOptions{})
	for side, list := range map[string]corev1.ResourceList{"requests": spec.Resources.Requests, "limits": spec.Resources.Limits} {
		for name := range list {
			if !isHugePages(name) {
				f.At(side).Key(string(name)).Enum(name, corev1.ResourceCPU, corev1.ResourceMemory)
			}
		}
	}
	for name, request := range spec.Resources.Requests {
		sum := needed[name]
		f.At("requests").Key(string(name)).Want(request.Cmp(sum) >= 0, request.String(),
			"must be greater than or equal to aggregate container requests of "+sum.String())
	}
}

// QOSClass says how readily a pod is given up when its node runs short.
func QOSClass(spec *corev1.PodSpec) corev1.PodQOSClass {
	var all []*corev1.ResourceRequirements
	if spec.Resources != nil && len(spec.Resources.Requests)+len(spec.Resources.Limits) > 0 {
		all = append(all, spec.Resources)
	} else {
		for _, list := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
			for i := range list {
				all = append(all, &list[i].Resources)
			}
		}
	}
	anySet, allFixed := false, true
	for _, resources := range all {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			request, limit := resources.Requests.Name(name, resource.DecimalSI), resources.Limits.Name(name, resource.DecimalSI)
			anySet = anySet || !request.IsZero() || !limit.IsZero()
			allFixed = allFixed && !limit.IsZero() && request.Cmp(*limit) == 0
		}
	}
	switch {
	case !anySet:
		return corev1.PodQOSBestEffort
	case allFixed:
		return corev1.PodQOSGuaranteed
	default:
		return corev1.PodQOSBurstable
	}
}

// Fill adds to a list the resources of from that it lacks.
func Fill(list *corev1.ResourceList, from corev1.ResourceList) {
	for name, amount := range from {
		if *list == nil {
			*list = corev1.ResourceList{}
		}
		if _, set := (*list)[name]; !set {
			(*list)[name] = amount
		}
	}
}
