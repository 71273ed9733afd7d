package admission

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	resourcehelper "k8s.io/component-helpers/resource"

	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
)

// limits returns the items of a namespace's LimitRanges, by what they limit.
func (r rules) limits(ctx context.Context, namespace string) (map[corev1.LimitType][]corev1.LimitRangeItem, error) {
	if present, err := registry.Exists[*corev1.LimitRange](ctx, r.registry, namespace); !present {
		return nil, err
	}
	ranges, err := registry.List[*corev1.LimitRange](ctx, r.registry, namespace)
	items := map[corev1.LimitType][]corev1.LimitRangeItem{}
	for _, limitRange := range ranges {
		for _, item := range limitRange.Spec.Limits {
			items[item.Type] = append(items[item.Type], item)
		}
	}
	return items, err
}

func (r rules) defaultLimits(ctx context.Context, pod *corev1.Pod) error {
	limits, err := r.limits(ctx, pod.Namespace)
	var notes []string
	fill := func(list *corev1.ResourceList, from corev1.ResourceList, what string) {
		var added []string
		for _, name := range slices.Sorted(maps.Keys(from)) {
			if _, set := (*list)[name]; !set {
				added = append(added, string(name))
			}
		}
		if podspec.Fill(list, from); len(added) > 0 {
			notes = append(notes, strings.Join(added, ", ")+" "+what)
		}
	}
	for _, item := range limits[corev1.LimitTypeContainer] {
		for c := range podspec.Containers(&pod.Spec) {
			fill(&c.Resources.Requests, item.DefaultRequest, "request for container "+c.Name)
			fill(&c.Resources.Limits, item.Default, "limit for container "+c.Name)
		}
	}
	if len(notes) > 0 {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, "kubernetes.io/limit-ranger", "LimitRanger plugin set: "+strings.Join(notes, "; "))
	}
	return err
}

// resourcesOf returns the requirements of a pod's lasting and init containers, and of the pod as a whole.
func resourcesOf(pod *corev1.Pod) map[corev1.LimitType][]corev1.ResourceRequirements {
	whole := resourcehelper.PodResourcesOptions{ExcludeOverhead: true}
	all := map[corev1.LimitType][]corev1.ResourceRequirements{
		corev1.LimitTypePod: {{Requests: resourcehelper.PodRequests(pod, whole), Limits: resourcehelper.PodLimits(pod, whole)}},
	}
	for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		all[corev1.LimitTypeContainer] = append(all[corev1.LimitTypeContainer], c.Resources)
	}
	return all
}

func (r rules) checkPodLimits(ctx context.Context, pod, old *corev1.Pod) error {
	resources := resourcesOf(pod)
	if old != nil && equality.Semantic.DeepEqual(resources, resourcesOf(old)) {
		return nil
	}
	return r.checkLimits(ctx, pod.Namespace, resources)
}

func (r rules) checkClaimLimits(ctx context.Context, claim, old *corev1.PersistentVolumeClaim) error {
	size := claim.Spec.Resources.Requests
	if old != nil && equality.Semantic.DeepEqual(size, old.Spec.Resources.Requests) {
		return nil
	}
	return r.checkLimits(ctx, claim.Namespace, map[corev1.LimitType][]corev1.ResourceRequirements{
		corev1.LimitTypePersistentVolumeClaim: {{Requests: size, Limits: size}},
	})
}

func (r rules) checkLimits(ctx context.Context, namespace string, resources map[corev1.LimitType][]corev1.ResourceRequirements) error {
	limits, err := r.limits(ctx, namespace)
	if err != nil {
		return err
	}
	var errs []error
	for _, kind := range slices.Sorted(maps.Keys(resources)) {
		for _, item := range limits[kind] {
			for _, requirements := range resources[kind] {
				errs = append(errs, breaches(item, requirements)...)
			}
		}
	}
	return utilerrors.NewAggregate(errs)
}

func breaches(item corev1.LimitRangeItem, r corev1.ResourceRequirements) (errs []error) {
	for name, least := range item.Min {
		if request := r.Requests[name]; request.Cmp(least) < 0 {
			errs = append(errs, fmt.Errorf("minimum %s usage per %s is %s, but request is %s", name, item.Type, &least, &request))
		}
	}
	for name, most := range item.Max {
		if limit, set := r.Limits[name]; !set {
			errs = append(errs, fmt.Errorf("maximum %s usage per %s is %s, but no limit is specified", name, item.Type, &most))
		} else if limit.Cmp(most) > 0 {
			errs = append(errs, fmt.Errorf("maximum %s usage per %s is %s, but limit is %s", name, item.Type, &most, &limit))
		}
	}
	for name, ratio := range item.MaxLimitRequestRatio {
		request, limit := r.Requests[name], r.Limits[name]
		if request.IsZero() || limit.IsZero() || float64(limit.MilliValue())*1000 > float64(request.MilliValue())*float64(ratio.MilliValue()) {
			errs = append(errs, fmt.Errorf("%s max limit to request ratio per %s is %s, but the limit is %s and the request %s", name, item.Type, &ratio, &limit, &request))
		}
	}
	return errs
}
