package podspec

import (
	"fmt"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/utils/ptr"
)

// Features is what one node can do and another cannot.
type Features struct {
	AppArmor, SELinux bool
	RecursiveReadOnly bool
	// UnsafeSysctls holds names, or prefixes that end in *.
	UnsafeSysctls []string
}

// safeSysctls affect only the pod that sets them.
var safeSysctls = []string{
	"kernel.shm_rmid_forced",
	"net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports", "net.ipv4.ip_unprivileged_port_start",
	"net.ipv4.ping_group_range", "net.ipv4.tcp_syncookies", "net.ipv4.tcp_fin_timeout",
	"net.ipv4.tcp_keepalive_time", "net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes",
	"net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem", "net.ipv4.tcp_slow_start_after_idle", "net.ipv4.tcp_notsent_lowat",
}

var (
	volumeKinds     = []string{"emptyDir", "hostPath", "configMap", "secret", "downwardAPI", "projected", "persistentVolumeClaim", "ephemeral", "nfs"}
	projectionKinds = []string{"configMap", "secret", "downwardAPI", "serviceAccountToken"}
)

// A Refusal names a field that the node cannot honour.
type Refusal struct {
	// Reason is for the pod's status.
	Reason string
	Field  string
	Why    string
}

func (r Refusal) String() string { return r.Field + ": " + r.Why }

type refusals []Refusal

func (r *refusals) when(condition bool, field, why string) {
	if condition {
		*r = append(*r, Refusal{Reason: "UnsupportedField", Field: field, Why: why})
	}
}

// Refusals returns the reasons not to run the pod at all. An ephemeral container is judged on its own.
func Refusals(pod *corev1.Pod, features Features) []Refusal {
	var r refusals
	spec := &pod.Spec
	r.when(spec.OS != nil && spec.OS.Name != corev1.Linux, "spec.os", "this node runs Linux")
	r.when(!ptr.Deref(spec.HostUsers, true), "spec.hostUsers", "Docker cannot give one pod a user namespace")
	r.when(len(spec.ResourceClaims) > 0, "spec.resourceClaims", "dynamic resource allocation is not supported")
	r.when(spec.Resources != nil && len(spec.Resources.Claims) > 0, "spec.resources.claims", "dynamic resource allocation is not supported")
	r.when(spec.Resources != nil && len(spec.Resources.Limits) > 0, "spec.resources.limits", "pods have no cgroup of their own: set limits on the containers")
	r.when(SecurityContext(pod).WindowsOptions != nil && ptr.Deref(SecurityContext(pod).WindowsOptions.HostProcess, false),
		"spec.securityContext.windowsOptions.hostProcess", "this node runs Linux")
	for _, v := range spec.Volumes {
		field := "spec.volumes{" + v.Name + "}."
		for _, kind := range SetFields(v.VolumeSource) {
			r.when(!slices.Contains(volumeKinds, kind), field+kind, "this kind of volume is not supported")
		}
		if v.EmptyDir != nil {
			r.when(v.EmptyDir.Medium != corev1.StorageMediumDefault && v.EmptyDir.Medium != corev1.StorageMediumMemory,
				field+"emptyDir.medium", "only disk and Memory are supported")
		}
		for _, source := range ptr.Deref(v.Projected, corev1.ProjectedVolumeSource{}).Sources {
			for _, kind := range SetFields(source) {
				r.when(!slices.Contains(projectionKinds, kind), field+"projected.sources."+kind, "this kind of source is not supported")
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(Sysctls(pod))) {
		if why := forbidSysctl(spec, name, features.UnsafeSysctls); why != "" {
			r = append(r, Refusal{"SysctlForbidden", "spec.securityContext.sysctls{" + name + "}", why})
		}
	}
	for c := range Containers(pod) {
		if c.Role != Ephemeral {
			r = append(r, ContainerRefusals(pod, c, features)...)
		}
	}
	return r
}

// ContainerRefusals returns the reasons not to run one container.
func ContainerRefusals(pod *corev1.Pod, c Container, features Features) []Refusal {
	var r refusals
	field, sc := c.Reference(pod).FieldPath+".", effective(pod, c.Container)
	r.when(len(c.VolumeDevices) > 0, field+"volumeDevices", "block volumes are not supported")
	r.when(len(c.Resources.Claims) > 0, field+"resources.claims", "dynamic resource allocation is not supported")
	for _, rule := range c.RestartPolicyRules {
		r.when(rule.Action != corev1.ContainerRestartRuleActionRestart, field+"restartPolicyRules.action", "only Restart is supported")
	}
	for _, m := range c.VolumeMounts {
		r.when(len(m.BindMountOptions) > 0, field+"volumeMounts.bindMountOptions", "Docker cannot set options on a bind mount")
		r.when(ptr.Deref(m.RecursiveReadOnly, "") == corev1.RecursiveReadOnlyEnabled && !features.RecursiveReadOnly,
			field+"volumeMounts.recursiveReadOnly", "this needs Docker 25 and Linux 5.12: upgrade, or use IfPossible")
	}
	r.when(sc.WindowsOptions != nil && ptr.Deref(sc.WindowsOptions.HostProcess, false), field+"securityContext.windowsOptions.hostProcess", "this node runs Linux")
	r.when(ptr.Deref(sc.ProcMount, corev1.DefaultProcMount) != corev1.DefaultProcMount, field+"securityContext.procMount", "Unmasked needs a user namespace, which Docker cannot give one pod")
	r.when(ptr.Deref(SecurityContext(pod).SupplementalGroupsPolicy, "") == corev1.SupplementalGroupsPolicyStrict && sc.RunAsGroup == nil,
		"spec.securityContext.supplementalGroupsPolicy", fmt.Sprintf("Docker leaves out the image's groups only if container %s has runAsGroup", c.Name))
	if p := sc.AppArmorProfile; p != nil && p.Type != corev1.AppArmorProfileTypeUnconfined && !features.AppArmor {
		r = append(r, Refusal{"AppArmor", field + "securityContext.appArmorProfile", "AppArmor is not enabled on this node"})
	}
	return r
}

func forbidSysctl(spec *corev1.PodSpec, name string, unsafe []string) string {
	allows := func(pattern string) bool {
		matched, _ := path.Match(pattern, name)
		return matched || pattern == name
	}
	switch namespace, _, _ := sysctl.GetNamespace(name); {
	case namespace == sysctl.UnknownNamespace:
		return "it applies to the whole host"
	case namespace == sysctl.NetNamespace && spec.HostNetwork:
		return "the pod uses the host's network"
	case namespace == sysctl.IPCNamespace && spec.HostIPC:
		return "the pod uses the host's IPC"
	case !slices.Contains(safeSysctls, name) && !slices.ContainsFunc(unsafe, allows):
		return "it is not known to be safe: allow it on the node with --allowed-unsafe-sysctls"
	}
	return ""
}

// SetFields returns the JSON names of the fields that are set in a union such as corev1.VolumeSource.
// Reflection makes a kind that a later API adds unsupported by name, instead of unnoticed.
func SetFields[Union corev1.VolumeSource | corev1.VolumeProjection | corev1.PersistentVolumeSource](union Union) []string {
	var names []string
	for field, value := range reflect.ValueOf(union).Fields() {
		if !value.IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			names = append(names, name)
		}
	}
	return names
}
