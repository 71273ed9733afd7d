// Package podspec defaults and validates the spec of a pod, wherever it appears: in a Pod, or in the
// template of a workload. It also covers the claim specs that pods embed.
package podspec

import (
	"iter"

	"github.com/distribution/reference"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"wherry.dev/wherry/apiserver/registry"
)

// Containers yields the init containers, the containers and the ephemeral containers of a spec.
func Containers(spec *corev1.PodSpec) iter.Seq[*corev1.Container] {
	return func(yield func(*corev1.Container) bool) {
		for _, list := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
		for i := range spec.EphemeralContainers {
			if !yield((*corev1.Container)(&spec.EphemeralContainers[i].EphemeralContainerCommon)) {
				return
			}
		}
	}
}

// Default fills in what pods and templates have in common.
func Default(spec *corev1.PodSpec) {
	registry.Default(&spec.DNSPolicy, corev1.DNSClusterFirst)
	registry.Default(&spec.RestartPolicy, corev1.RestartPolicyAlways)
	registry.Default(&spec.SchedulerName, corev1.DefaultSchedulerName)
	registry.DefaultPtr(&spec.SecurityContext, corev1.PodSecurityContext{})
	registry.DefaultPtr(&spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	registry.Default(&spec.ServiceAccountName, spec.DeprecatedServiceAccount)
	spec.DeprecatedServiceAccount = spec.ServiceAccountName
	for c := range Containers(spec) {
		defaultContainer(c)
	}
	for i := range spec.Volumes {
		defaultVolume(&spec.Volumes[i].VolumeSource)
	}
	RoundUp(spec.Overhead)
	if spec.Resources != nil {
		RoundUp(spec.Resources.Limits, spec.Resources.Requests)
	}
}

// RoundUp rounds quantities up to thousandths, the finest unit that the API keeps.
func RoundUp(lists ...corev1.ResourceList) {
	for _, list := range lists {
		for name, quantity := range list {
			if exact := quantity.RoundUp(resource.Milli); !exact {
				list[name] = quantity
			}
		}
	}
}

func defaultContainer(c *corev1.Container) {
	if c.ImagePullPolicy == "" {
		c.ImagePullPolicy = pullPolicyFor(c.Image)
	}
	registry.Default(&c.TerminationMessagePath, corev1.TerminationMessagePathDefault)
	registry.Default(&c.TerminationMessagePolicy, corev1.TerminationMessageReadFile)
	for i := range c.Ports {
		registry.Default(&c.Ports[i].Protocol, corev1.ProtocolTCP)
	}
	for _, env := range c.Env {
		if from := env.ValueFrom; from != nil {
			defaultFieldRef(from.FieldRef)
			if from.FileKeyRef != nil {
				registry.DefaultPtr(&from.FileKeyRef.Optional, false)
			}
		}
	}
	RoundUp(c.Resources.Limits, c.Resources.Requests)
	for _, probe := range []*corev1.Probe{c.LivenessProbe, c.ReadinessProbe, c.StartupProbe} {
		if probe != nil {
			defaultProbe(probe)
		}
	}
	if c.Lifecycle != nil {
		for _, hook := range []*corev1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				defaultHTTPGet(hook.HTTPGet)
			}
		}
	}
}

// pullPolicyFor pulls every time an image whose name promises nothing about its content.
func pullPolicyFor(image string) corev1.PullPolicy {
	if named, err := reference.ParseNormalizedNamed(image); err == nil {
		if tagged, ok := reference.TagNameOnly(named).(reference.Tagged); ok && tagged.Tag() == "latest" {
			return corev1.PullAlways
		}
	}
	return corev1.PullIfNotPresent
}

func defaultProbe(probe *corev1.Probe) {
	registry.Default(&probe.TimeoutSeconds, 1)
	registry.Default(&probe.PeriodSeconds, 10)
	registry.Default(&probe.SuccessThreshold, 1)
	registry.Default(&probe.FailureThreshold, 3)
	defaultHTTPGet(probe.HTTPGet)
	if probe.GRPC != nil {
		registry.DefaultPtr(&probe.GRPC.Service, "")
	}
}

func defaultHTTPGet(get *corev1.HTTPGetAction) {
	if get != nil {
		registry.Default(&get.Path, "/")
		registry.Default(&get.Scheme, corev1.URISchemeHTTP)
	}
}

func defaultFieldRef(ref *corev1.ObjectFieldSelector) {
	if ref != nil {
		registry.Default(&ref.APIVersion, "v1")
	}
}

func defaultVolume(v *corev1.VolumeSource) {
	const fileMode = 0o644
	switch {
	case *v == corev1.VolumeSource{}:
		v.EmptyDir = &corev1.EmptyDirVolumeSource{}
	case v.HostPath != nil:
		registry.DefaultPtr(&v.HostPath.Type, corev1.HostPathUnset)
	case v.Secret != nil:
		registry.DefaultPtr(&v.Secret.DefaultMode, fileMode)
	case v.ConfigMap != nil:
		registry.DefaultPtr(&v.ConfigMap.DefaultMode, fileMode)
	case v.DownwardAPI != nil:
		registry.DefaultPtr(&v.DownwardAPI.DefaultMode, fileMode)
		defaultDownwardFiles(v.DownwardAPI.Items)
	case v.Projected != nil:
		registry.DefaultPtr(&v.Projected.DefaultMode, fileMode)
		for _, source := range v.Projected.Sources {
			if source.DownwardAPI != nil {
				defaultDownwardFiles(source.DownwardAPI.Items)
			}
			if source.ServiceAccountToken != nil {
				registry.DefaultPtr(&source.ServiceAccountToken.ExpirationSeconds, 3600)
			}
		}
	case v.Ephemeral != nil && v.Ephemeral.VolumeClaimTemplate != nil:
		DefaultClaim(&v.Ephemeral.VolumeClaimTemplate.Spec)
	case v.Image != nil:
		registry.Default(&v.Image.PullPolicy, pullPolicyFor(v.Image.Reference))
	default:
		defaultForeignVolume(v)
	}
}

func defaultDownwardFiles(files []corev1.DownwardAPIVolumeFile) {
	for _, file := range files {
		defaultFieldRef(file.FieldRef)
	}
}
