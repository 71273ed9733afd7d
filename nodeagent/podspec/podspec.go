// Package podspec reads a pod's spec: what each field means for a container, and which fields a node refuses.
// It changes nothing and keeps no state.
package podspec

import (
	"cmp"
	"iter"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/engine"
)

// Role is the part that a container plays in its pod.
type Role int

// A sidecar is an init container that keeps running.
const (
	Init Role = iota
	Sidecar
	Main
	Ephemeral
)

// Container is any container of a pod. It points into the pod, which must not change.
type Container struct {
	*corev1.Container
	Role Role
	// Target is the container whose processes an ephemeral container sees.
	Target string
}

// Containers yields a pod's containers in the order in which they start.
func Containers(pod *corev1.Pod) iter.Seq[Container] {
	return func(yield func(Container) bool) {
		for i := range pod.Spec.InitContainers {
			c := Container{Container: &pod.Spec.InitContainers[i], Role: Init}
			if podinfo.IsSidecar(c.Container) {
				c.Role = Sidecar
			}
			if !yield(c) {
				return
			}
		}
		for i := range pod.Spec.Containers {
			if !yield(Container{Container: &pod.Spec.Containers[i], Role: Main}) {
				return
			}
		}
		for i := range pod.Spec.EphemeralContainers {
			e := &pod.Spec.EphemeralContainers[i]
			if !yield(Container{(*corev1.Container)(&e.EphemeralContainerCommon), Ephemeral, e.TargetContainerName}) {
				return
			}
		}
	}
}

// Find returns the pod's container of that name.
func Find(pod *corev1.Pod, name string) (Container, bool) {
	for c := range Containers(pod) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// Reference is what an Event about the container refers to.
func (c Container) Reference(pod *corev1.Pod) *corev1.ObjectReference {
	list := [...]string{Init: "initContainers", Sidecar: "initContainers", Main: "containers", Ephemeral: "ephemeralContainers"}[c.Role]
	return &corev1.ObjectReference{
		APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
		FieldPath: "spec." + list + "{" + c.Name + "}",
	}
}

// Hooks returns the container's lifecycle, which may be empty.
func (c Container) Hooks() corev1.Lifecycle { return ptr.Deref(c.Lifecycle, corev1.Lifecycle{}) }

// criticalPriority is the value of the priority class system-cluster-critical.
const criticalPriority = 2_000_000_000

// Critical reports whether the pod is one that the cluster needs, which a node never evicts for its own sake.
func Critical(pod *corev1.Pod) bool { return ptr.Deref(pod.Spec.Priority, 0) >= criticalPriority }

// Grace is the time that the pod's containers have to stop.
func Grace(pod *corev1.Pod) time.Duration {
	return Seconds(ptr.Deref(cmp.Or(pod.DeletionGracePeriodSeconds, pod.Spec.TerminationGracePeriodSeconds), corev1.DefaultTerminationGracePeriodSeconds))
}

// Seconds converts a field of the API, which may hold more than a Duration can.
func Seconds[N int32 | int64](n N) time.Duration {
	const century = 100 * 365 * 24 * 3600
	return time.Duration(min(int64(n), century)) * time.Second
}

// Namespaces says what the pod shares.
func Namespaces(pod *corev1.Pod) engine.Namespaces {
	return engine.Namespaces{
		HostNetwork: pod.Spec.HostNetwork, HostIPC: pod.Spec.HostIPC, HostPID: pod.Spec.HostPID,
		SharedPID: ptr.Deref(pod.Spec.ShareProcessNamespace, false),
	}
}

// NetNS returns the path of the network namespace that the pod's containers use.
func NetNS(pod *corev1.Pod, sandbox engine.Container) string {
	if pod.Spec.HostNetwork {
		return "/proc/thread-self/ns/net"
	}
	return sandbox.NetNS()
}

// Expand replaces each $(NAME) that has a value. $$ stands for $, and all else stays as written.
func Expand(text string, values map[string]string) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(text, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		inside, rest, closed := strings.Cut(after, ")")
		switch {
		case strings.HasPrefix(after, "$"):
			out.WriteByte('$')
			text = after[1:]
		case strings.HasPrefix(after, "(") && closed:
			value, ok := values[inside[1:]]
			if !ok {
				value = "$" + inside + ")"
			}
			out.WriteString(value)
			text = rest
		default:
			out.WriteByte('$')
			text = after
		}
	}
}

// ExpandAll expands each of a list.
func ExpandAll(list []string, values map[string]string) []string {
	var out []string
	for _, text := range list {
		out = append(out, Expand(text, values))
	}
	return out
}
