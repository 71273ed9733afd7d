package node

import (
	"maps"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/nodeagent/engine"
)

// Host is what a node says of itself.
type Host struct {
	Name    string
	IP      netip.Addr
	Port    int32
	Version string
	Labels  map[string]string
	// Annotations are set along with the labels.
	Annotations map[string]string
	// Capacity is all that the host has, and Reserved the part of it that is not for pods.
	Capacity, Reserved corev1.ResourceList
	// Engine returns the latest description of the container engine, which may be upgraded under the agent.
	Engine func() engine.Info
}

func (h Host) labels() map[string]string {
	labels := map[string]string{
		// A label's value is shorter than a node's name may be.
		corev1.LabelHostname: strings.TrimRight(h.Name[:min(len(h.Name), 63)], "-."),
		corev1.LabelOSStable: runtime.GOOS, "beta.kubernetes.io/os": runtime.GOOS,
		corev1.LabelArchStable: runtime.GOARCH, "beta.kubernetes.io/arch": runtime.GOARCH,
	}
	maps.Copy(labels, h.Labels)
	return labels
}

// status keeps what others have put in the present one: conditions, extended resources and external addresses.
func (h Host) status(present corev1.NodeStatus, health health, now time.Time) corev1.NodeStatus {
	s := *present.DeepCopy()
	if s.Capacity == nil {
		s.Capacity = corev1.ResourceList{}
	}
	maps.Copy(s.Capacity, h.Capacity)
	s.Allocatable = s.Capacity.DeepCopy()
	for name, reserved := range h.Reserved {
		if left, ok := s.Allocatable[name]; ok {
			if left.Sub(reserved); left.Sign() < 0 {
				left.Set(0)
			}
			s.Allocatable[name] = left
		}
	}

	others := slices.DeleteFunc(s.Addresses, func(a corev1.NodeAddress) bool {
		return a.Type == corev1.NodeInternalIP || a.Type == corev1.NodeHostName
	})
	s.Addresses = append([]corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: h.IP.String()}, {Type: corev1.NodeHostName, Address: h.Name}}, others...)
	s.DaemonEndpoints.KubeletEndpoint.Port = h.Port
	info := h.Engine()
	s.NodeInfo = corev1.NodeSystemInfo{
		MachineID: readID("/etc/machine-id"), SystemUUID: readID("/sys/class/dmi/id/product_uuid"), BootID: readID("/proc/sys/kernel/random/boot_id"),
		KernelVersion: info.Kernel, OSImage: info.OS, ContainerRuntimeVersion: info.Name + "://" + info.Version,
		KubeletVersion: h.Version, OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH,
	}

	if health.images != nil {
		s.Images = health.images
	}

	var problems []string
	for _, part := range slices.Sorted(maps.Keys(health.problems)) {
		problems = append(problems, part+": "+health.problems[part])
	}
	for _, c := range []corev1.NodeCondition{
		condition(corev1.NodeMemoryPressure, health.memoryPressure,
			"KubeletHasInsufficientMemory", "the host is short of memory", "KubeletHasSufficientMemory", "the host has enough memory"),
		condition(corev1.NodeDiskPressure, health.diskPressure,
			"KubeletHasDiskPressure", "the host is short of disk space or inodes", "KubeletHasNoDiskPressure", "the host has enough disk space"),
		condition(corev1.NodePIDPressure, health.pidPressure,
			"KubeletHasInsufficientPID", "the host is short of process ids", "KubeletHasSufficientPID", "the host has enough process ids"),
		condition(corev1.NodeReady, len(problems) == 0,
			"KubeletReady", "the node can run pods", "KubeletNotReady", strings.Join(problems, "; ")),
	} {
		s.Conditions = setCondition(s.Conditions, c, metav1.NewTime(now))
	}
	return s
}

func condition(kind corev1.NodeConditionType, holds bool, reason, message, reasonIfNot, messageIfNot string) corev1.NodeCondition {
	if holds {
		return corev1.NodeCondition{Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message}
	}
	return corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, Reason: reasonIfNot, Message: messageIfNot}
}

// setCondition leaves the times of an unchanged condition alone. It is the Lease that shows a node to be alive.
func setCondition(list []corev1.NodeCondition, c corev1.NodeCondition, now metav1.Time) []corev1.NodeCondition {
	c.LastHeartbeatTime, c.LastTransitionTime = now, now
	n := slices.IndexFunc(list, func(old corev1.NodeCondition) bool { return old.Type == c.Type })
	if n < 0 {
		return append(list, c)
	}
	if old := list[n]; old.Status == c.Status {
		if c.LastTransitionTime = old.LastTransitionTime; old.Reason == c.Reason && old.Message == c.Message {
			return list
		}
	}
	list[n] = c
	return list
}

func readID(path string) string {
	text, _ := os.ReadFile(path) // Not every host has each.
	return strings.TrimSpace(string(text))
}
