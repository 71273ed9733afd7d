package podspec

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/internal/podinfo"
)

// containerRules checks containers against the pod that they are in.
type containerRules struct {
	spec    *corev1.PodSpec
	volumes map[string]*corev1.VolumeSource
	names   sets.Set[string]
}

func validateContainers(f check.Field, spec *corev1.PodSpec) {
	rules := containerRules{spec: spec, volumes: map[string]*corev1.VolumeSource{}, names: sets.New[string]()}
	for i := range spec.Volumes {
		rules.volumes[spec.Volumes[i].Name] = &spec.Volumes[i].VolumeSource
	}
	f.At("containers").Require(len(spec.Containers) > 0)
	hostPorts := sets.New[string]()
	f.At("containers").Each(spec.Containers, func(f check.Field, c *corev1.Container) {
		rules.common(f, c)
		rules.handlers(f, c)
		rules.hostPorts(f.At("ports"), c.Ports, hostPorts)
	})
	f.At("initContainers").Each(spec.InitContainers, rules.initContainer)
	targets := rules.names.Clone()
	f.At("ephemeralContainers").Each(spec.EphemeralContainers, func(f check.Field, c *corev1.EphemeralContainer) {
		rules.ephemeralContainer(f, (*corev1.Container)(&c.EphemeralContainerCommon))
		if c.TargetContainerName != "" && !targets.Has(c.TargetContainerName) {
			f.At("targetContainerName").NotFound(c.TargetContainerName)
		}
	})
}

func (r containerRules) initContainer(f check.Field, c *corev1.Container) {
	r.common(f, c)
	// Init containers run one at a time, so they do not compete for ports.
	r.hostPorts(f.At("ports"), c.Ports, sets.New[string]())
	if podinfo.IsSidecar(c) {
		r.handlers(f, c)
	} else {
		forbidHandlers(f, c, "may not be set for init containers without restartPolicy=Always")
	}
}

func (r containerRules) ephemeralContainer(f check.Field, c *corev1.Container) {
	const detail = "cannot be set for an Ephemeral Container"
	r.common(f, c)
	forbidHandlers(f, c, detail)
	f.At("ports").Forbid(len(c.Ports) > 0, detail)
	f.At("resources").Forbid(len(c.Resources.Limits)+len(c.Resources.Requests) > 0, detail)
	f.At("resizePolicy").Forbid(len(c.ResizePolicy) > 0, detail)
	f.At("restartPolicy").Forbid(c.RestartPolicy != nil, detail)
	f.At("volumeMounts").Each(c.VolumeMounts, func(f check.Field, mount *corev1.VolumeMount) {
		f.At("subPath").Forbid(mount.SubPath != "", detail)
		f.At("subPathExpr").Forbid(mount.SubPathExpr != "", detail)
	})
}

func (r containerRules) common(f check.Field, c *corev1.Container) {
	f.At("name").Required(c.Name, check.DNSLabel)
	f.At("name").Unique(r.names, c.Name)
	f.At("image").Require(c.Image != "")
	f.At("imagePullPolicy").RequiredEnum(c.ImagePullPolicy, corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever)
	f.At("terminationMessagePolicy").RequiredEnum(c.TerminationMessagePolicy, corev1.TerminationMessageReadFile, corev1.TerminationMessageFallbackToLogsOnError)
	validatePorts(f.At("ports"), c.Ports)
	f.At("env").Each(c.Env, validateEnv)
	f.At("envFrom").Each(c.EnvFrom, validateEnvFrom)
	for i := range c.EnvFrom {
		f.At("envFrom").Want(len(check.Members(&c.EnvFrom[i])) == 1, "", "each must specify exactly one of `configMapRef` and `secretRef`")
	}
	r.mounts(f, c)
	r.restarts(f, c)
	ValidateResources(f.At("resources"), &c.Resources)
	f.At("hostCgroupNamespace").Forbid(c.HostCgroupNamespace != nil, "choosing a container's cgroup namespace is not supported")
	f.At("securityContext").IfSet(c.SecurityContext, validateContainerSecurity)
}

func (r containerRules) restarts(f check.Field, c *corev1.Container) {
	f.At("restartPolicy").OptionalEnum(c.RestartPolicy, corev1.ContainerRestartPolicyAlways, corev1.ContainerRestartPolicyOnFailure, corev1.ContainerRestartPolicyNever)
	if len(c.RestartPolicyRules) > 0 {
		f.At("restartPolicy").Require(c.RestartPolicy != nil)
	}
	f.At("restartPolicyRules").MaxItems(len(c.RestartPolicyRules), 20)
	f.At("restartPolicyRules").Each(c.RestartPolicyRules, func(f check.Field, rule *corev1.ContainerRestartRule) {
		f.At("action").Enum(rule.Action, corev1.ContainerRestartRuleActionRestart, corev1.ContainerRestartRuleActionRestartAllContainers)
		if f = f.At("exitCodes"); f.Require(rule.ExitCodes != nil) {
			f.At("operator").Enum(rule.ExitCodes.Operator, corev1.ContainerRestartRuleOnExitCodesOpIn, corev1.ContainerRestartRuleOnExitCodesOpNotIn)
			f.At("values").MaxItems(len(rule.ExitCodes.Values), 255)
		}
	})
	resized := sets.New[corev1.ResourceName]()
	for i, policy := range c.ResizePolicy {
		f := f.At("resizePolicy")
		f.Index(i).Unique(resized, policy.ResourceName)
		f.RequiredEnum(policy.ResourceName, corev1.ResourceCPU, corev1.ResourceMemory)
		f.RequiredEnum(policy.RestartPolicy, corev1.NotRequired, corev1.RestartContainer)
		f.Want(r.spec.RestartPolicy != corev1.RestartPolicyNever || policy.RestartPolicy == corev1.NotRequired,
			policy.RestartPolicy, "must be 'NotRequired' when `restartPolicy` is 'Never'")
	}
}

// ValidateProtocol checks the protocol of a port.
func ValidateProtocol(f check.Field, protocol corev1.Protocol) {
	f.RequiredEnum(protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
}

func validatePorts(f check.Field, ports []corev1.ContainerPort) {
	names := sets.New[string]()
	f.Each(ports, func(f check.Field, port *corev1.ContainerPort) {
		if port.Name != "" {
			f.At("name").Is(port.Name, validation.IsValidPortName)
			f.At("name").Unique(names, port.Name)
		}
		if f.At("containerPort").Require(port.ContainerPort != 0) {
			f.At("containerPort").Port(port.ContainerPort)
		}
		if port.HostPort != 0 {
			f.At("hostPort").Port(port.HostPort)
		}
		ValidateProtocol(f.At("protocol"), port.Protocol)
	})
}

func (r containerRules) hostPorts(f check.Field, ports []corev1.ContainerPort, taken sets.Set[string]) {
	f.Each(ports, func(f check.Field, port *corev1.ContainerPort) {
		if port.HostPort == 0 {
			return
		}
		f = f.At("hostPort")
		f.Unique(taken, fmt.Sprintf("%s/%s/%d", port.Protocol, port.HostIP, port.HostPort))
		f.Want(!r.spec.HostNetwork || port.HostPort == port.ContainerPort, port.HostPort, "must match `containerPort` when `hostNetwork` is true")
	})
}

func (r containerRules) mounts(container check.Field, c *corev1.Container) {
	privileged := c.SecurityContext != nil && c.SecurityContext.Privileged != nil && *c.SecurityContext.Privileged
	paths := sets.New[string]()
	target := func(f check.Field, volume, pathField, path string) {
		if f.At("name").Require(volume != "") && r.volumes[volume] == nil {
			f.At("name").NotFound(volume)
		}
		f.At(pathField).Require(path != "")
		f.At(pathField).Want(!paths.Has(path), path, "must be unique")
		paths.Insert(path)
	}
	container.At("volumeMounts").Each(c.VolumeMounts, func(f check.Field, mount *corev1.VolumeMount) {
		target(f, mount.Name, "mountPath", mount.MountPath)
		f.At("subPathExpr").Want(mount.SubPath == "" || mount.SubPathExpr == "", mount.SubPathExpr, "subPathExpr and subPath are mutually exclusive")

		// Kubernetes reports the remaining fields without the mount's index.
		f = container.At("volumeMounts")
		f.At("subPath").Optional(mount.SubPath, check.RelativePath)
		f.At("subPathExpr").Optional(mount.SubPathExpr, check.RelativePath)
		propagation := corev1.MountPropagationNone
		if mount.MountPropagation != nil {
			propagation = *mount.MountPropagation
		}
		f.At("mountPropagation").Enum(propagation, corev1.MountPropagationNone, corev1.MountPropagationHostToContainer, corev1.MountPropagationBidirectional)
		f.At("mountPropagation").Forbid(propagation == corev1.MountPropagationBidirectional && !privileged,
			"Bidirectional mount propagation is available only to privileged containers")
		if mode := mount.RecursiveReadOnly; mode != nil && *mode != corev1.RecursiveReadOnlyDisabled {
			f.At("recursiveReadOnly").Enum(*mode, corev1.RecursiveReadOnlyDisabled, corev1.RecursiveReadOnlyIfPossible, corev1.RecursiveReadOnlyEnabled)
			f.At("recursiveReadOnly").Forbid(!mount.ReadOnly || propagation != corev1.MountPropagationNone, "needs readOnly, and no mount propagation")
		}
	})
	container.At("volumeDevices").Each(c.VolumeDevices, func(f check.Field, device *corev1.VolumeDevice) {
		target(f, device.Name, "devicePath", device.DevicePath)
		f.At("devicePath").Is(device.DevicePath, check.NoBacksteps)
		if volume := r.volumes[device.Name]; volume != nil {
			f.At("name").Want(volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil, device.Name,
				"can only use volume source type of PersistentVolumeClaim or Ephemeral for block mode")
		}
	})
}

// ValidateImages refuses padded image names. Templates may hold them, for tools that fill them in later.
func ValidateImages(f check.Field, spec *corev1.PodSpec) {
	trimmed := func(f check.Field, c *corev1.Container) {
		f.At("image").Want(c.Image == strings.TrimSpace(c.Image), c.Image, "must not have leading or trailing whitespace")
	}
	f.At("containers").Each(spec.Containers, trimmed)
	f.At("initContainers").Each(spec.InitContainers, trimmed)
}
