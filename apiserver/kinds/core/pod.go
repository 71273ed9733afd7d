package core

import (
	"context"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	resourcehelper "k8s.io/component-helpers/resource"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/podinfo"
)

var podKind = registry.Kind[*corev1.Pod]{
	Resource:      "pods",
	ShortNames:    []string{"po"},
	Categories:    registry.InAll,
	Generation:    true,
	ReturnDeleted: true,
	Default:       defaultPod,
	PrepareCreate: prepareNewPod,
	Validate: func(f check.Field, pod *corev1.Pod) {
		podspec.Validate(f.At("spec"), &pod.Spec)
		podspec.ValidateImages(f.At("spec"), &pod.Spec)
		if cost, ok := pod.Annotations[corev1.PodDeletionCost]; ok {
			_, err := strconv.ParseInt(cost, 10, 32)
			f.At("metadata", "annotations").Key(corev1.PodDeletionCost).Want(err == nil, cost, "must be a 32bit integer")
		}
	},
	ValidateCreate: func(f check.Field, pod *corev1.Pod) {
		f.At("spec", "ephemeralContainers").Forbid(len(pod.Spec.EphemeralContainers) > 0, "cannot be set on create; use the ephemeralcontainers subresource instead")
		f.At("spec", "nodeName").Forbid(pod.Spec.NodeName != "" && len(pod.Spec.SchedulingGates) > 0, "cannot be set until all schedulingGates have been cleared")
	},
	ValidateUpdate: validatePodUpdate,
	GracePeriod:    podGracePeriod,
	Parts: map[string]registry.Part[*corev1.Pod]{
		"status":              {Take: takePodStatus, Validate: validatePodStatus, Ignores: "spec"},
		"resize":              {Take: takeResources, Validate: validateResize, Ignores: "status"},
		"ephemeralcontainers": {Take: takeEphemeralContainers, Validate: validateEphemeralUpdate, Ignores: "status"},
	},
	IndexedField: "spec.nodeName",
	Fields: func(pod *corev1.Pod) fields.Set {
		return fields.Set{
			"spec.nodeName":            pod.Spec.NodeName,
			"spec.restartPolicy":       string(pod.Spec.RestartPolicy),
			"spec.schedulerName":       pod.Spec.SchedulerName,
			"spec.serviceAccountName":  pod.Spec.ServiceAccountName,
			"spec.hostNetwork":         strconv.FormatBool(pod.Spec.HostNetwork),
			"status.phase":             string(pod.Status.Phase),
			"status.podIP":             pod.Status.PodIP,
			"status.nominatedNodeName": pod.Status.NominatedNodeName,
		}
	},
	Row: podRow,
}

// defaultPod adds the defaults that a template does not get, so that its pods follow later edits.
func defaultPod(pod *corev1.Pod) {
	spec := &pod.Spec
	podspec.Default(spec)
	registry.DefaultPtr(&spec.EnableServiceLinks, corev1.DefaultEnableServiceLinks)
	if *spec.TerminationGracePeriodSeconds < 0 {
		*spec.TerminationGracePeriodSeconds = 1
	}
	for c := range podspec.Containers(spec) {
		podspec.Fill(&c.Resources.Requests, c.Resources.Limits)
		if spec.HostNetwork {
			for i := range c.Ports {
				registry.Default(&c.Ports[i].HostPort, c.Ports[i].ContainerPort)
			}
		}
	}
	if spec.Resources != nil && len(spec.Resources.Limits) > 0 {
		needed := resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{})
		for name := range needed {
			if !resourcehelper.IsSupportedPodLevelResource(name) {
				delete(needed, name)
			}
		}
		podspec.Fill(&spec.Resources.Requests, needed)
		podspec.Fill(&spec.Resources.Requests, spec.Resources.Limits)
	}

	status := &pod.Status
	if len(status.PodIPs) > 0 {
		registry.Default(&status.PodIP, status.PodIPs[0].IP)
	}
	if status.PodIP != "" && (len(status.PodIPs) == 0 || status.PodIPs[0].IP != status.PodIP) {
		status.PodIPs = []corev1.PodIP{{IP: status.PodIP}}
	}
}

func prepareNewPod(_ context.Context, pod *corev1.Pod) {
	podspec.ResolveLabelKeys(pod)
	pod.Status = corev1.PodStatus{Phase: corev1.PodPending, QOSClass: podspec.QOSClass(&pod.Spec)}
	if len(pod.Spec.SchedulingGates) > 0 {
		setPodCondition(pod, corev1.PodCondition{
			Type: corev1.PodScheduled, Status: corev1.ConditionFalse,
			Reason: corev1.PodReasonSchedulingGated, Message: "The pod waits for its scheduling gates to be removed",
		})
	}
}

// podGracePeriod lets a pod go at once if no node has anything of it to stop.
func podGracePeriod(pod *corev1.Pod, requested *int64) int64 {
	if pod.Spec.NodeName == "" || podinfo.Ended(pod) {
		return 0
	}
	if requested == nil {
		return *pod.Spec.TerminationGracePeriodSeconds
	}
	return *requested
}

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	for i := range pod.Status.Conditions {
		if pod.Status.Conditions[i].Type == kind {
			return &pod.Status.Conditions[i]
		}
	}
	return nil
}

func podIs(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	condition := podCondition(pod, kind)
	return condition != nil && condition.Status == corev1.ConditionTrue
}

func setPodCondition(pod *corev1.Pod, condition corev1.PodCondition) {
	condition.LastTransitionTime = metav1.Now()
	existing := podCondition(pod, condition.Type)
	if existing == nil {
		pod.Status.Conditions = append(pod.Status.Conditions, condition)
		return
	}
	if existing.Status == condition.Status {
		condition.LastTransitionTime = existing.LastTransitionTime
	}
	*existing = condition
}
