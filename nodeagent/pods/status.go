package pods

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/volume"
)

const (
	idScheme    = "docker://"
	imageScheme = "docker-pullable://"

	reasonCreating     = "ContainerCreating"
	reasonInitializing = "PodInitializing"
	reasonCrashLoop    = "CrashLoopBackOff"
	reasonStartError   = "StartError"
	reasonOOMKilled    = "OOMKilled"
	reasonLost         = "ContainerStatusUnknown"
	reasonEvicted      = "Evicted"
	reasonDeadline     = "DeadlineExceeded"
)

// A verdict is a reason and its explanation. The zero value is none.
type verdict struct{ Reason, Message string }

// A report is what a pod's status tells beyond its world.
type report struct {
	world
	// Failure is why the node failed the pod, if it did.
	Failure verdict
	// Waiting holds why each container's last start failed.
	Waiting map[string]verdict
	// ResizePending is why a resize was not granted, and ResizeError why one that was did not take effect.
	ResizePending verdict
	ResizeError   string

	HostIP, PodIP netip.Addr
	StartTime     time.Time
	Features      podspec.Features
}

// status returns the pod's status. What others own in the present one, such as readiness gates, is kept.
func (r report) status(now time.Time) corev1.PodStatus {
	s := *r.Pod.Status.DeepCopy()
	s.ObservedGeneration, s.QOSClass, s.StartTime = r.Pod.Generation, podspec.QOS(r.Pod), new(apiTime(r.StartTime))
	s.HostIP, s.HostIPs = r.HostIP.String(), []corev1.HostIP{{IP: r.HostIP.String()}}
	if r.PodIP.IsValid() {
		s.PodIP, s.PodIPs = r.PodIP.String(), []corev1.PodIP{{IP: r.PodIP.String()}}
	}
	if !podinfo.Ended(r.Pod) {
		s.Phase, s.Reason, s.Message = r.phase(), r.Failure.Reason, r.Failure.Message
	}

	s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses = nil, nil, nil
	var unready []string
	for c := range podspec.Containers(r.Pod) {
		cs := r.containerStatus(c, now)
		switch c.Role {
		case podspec.Init, podspec.Sidecar:
			s.InitContainerStatuses = append(s.InitContainerStatuses, cs)
		case podspec.Main:
			s.ContainerStatuses = append(s.ContainerStatuses, cs)
		case podspec.Ephemeral:
			s.EphemeralContainerStatuses = append(s.EphemeralContainerStatuses, cs)
		}
		if !cs.Ready && (c.Role == podspec.Main || c.Role == podspec.Sidecar) {
			unready = append(unready, c.Name)
		}
	}
	// kubectl shows a container's reason before the pod's, so a pod that never ran has no containers to tell of.
	if s.Phase == corev1.PodFailed && s.Reason != "" && !r.anyRan() {
		s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses = nil, nil, nil
	}
	// Clients expect the order of names here, as Kubernetes gives it.
	slices.SortFunc(s.ContainerStatuses, func(a, b corev1.ContainerStatus) int { return strings.Compare(a.Name, b.Name) })
	r.setConditions(conditions{&s, r.Pod.Generation, now}, unready)
	return s
}

func (r report) phase() corev1.PodPhase {
	succeeded, started := r.Failure.Reason == "", true
	for _, c := range r.Pod.Spec.Containers {
		i := r.latest(c.Name)
		succeeded = succeeded && i.exited() && i.ExitCode == 0
		started = started && i != nil && (i.Hooked || i.exited() || i.Attempt > 0)
	}
	switch {
	case r.ended() && succeeded:
		return corev1.PodSucceeded
	case r.ended():
		return corev1.PodFailed
	case started:
		return corev1.PodRunning
	}
	return corev1.PodPending
}

// incomplete returns the init containers that the pod has yet to pass for the first time.
func (r report) incomplete() []string {
	if slices.ContainsFunc(r.Pod.Spec.Containers, func(c corev1.Container) bool { return r.latest(c.Name) != nil }) {
		return nil
	}
	var names []string
	for _, c := range r.Pod.Spec.InitContainers[r.gate():] {
		names = append(names, c.Name)
	}
	return names
}

func (r report) containerStatus(c podspec.Container, now time.Time) corev1.ContainerStatus {
	cs := corev1.ContainerStatus{Name: c.Name, Image: c.Image, Started: new(false), StopSignal: c.Hooks().StopSignal}
	for _, m := range c.VolumeMounts {
		status := corev1.VolumeMountStatus{Name: m.Name, MountPath: m.MountPath, ReadOnly: m.ReadOnly}
		if volume.RecursiveReadOnly(m, r.Features) {
			status.RecursiveReadOnly = new(corev1.RecursiveReadOnlyEnabled)
		} else if m.ReadOnly {
			status.RecursiveReadOnly = new(corev1.RecursiveReadOnlyDisabled)
		}
		cs.VolumeMounts = append(cs.VolumeMounts, status)
	}
	if c.Role != podspec.Ephemeral {
		cs.AllocatedResources, cs.Resources = c.Resources.Requests, &c.Resources
	}

	history := r.history(c.Name)
	if i := last(history); i.running() && !i.Hooked && !r.ending() {
		history = history[:len(history)-1] // It has not started until its postStart hook returns.
	}
	i := last(history)
	if i == nil {
		cs.State.Waiting = r.waiting(c)
		return cs
	}
	cs.ContainerID, cs.RestartCount, cs.Image, cs.ImageID = idScheme+i.ID, i.Attempt, i.Image, idScheme+i.ImageID
	cs.User = cmp.Or(podspec.User(r.Pod, c.Container), i.User)
	if i.ImageDigest != "" {
		cs.ImageID = imageScheme + i.ImageDigest
	}
	if before := last(history[:len(history)-1]); before.exited() {
		cs.LastTerminationState.Terminated = terminated(before)
	}
	switch {
	case i.running():
		cs.State.Running = &corev1.ContainerStateRunning{StartedAt: apiTime(i.StartedAt)}
		cs.Started = new(i.Hooked && i.Started)
		cs.Ready = *cs.Started && r.inSandbox(i) && (c.Role == podspec.Main || c.Role == podspec.Sidecar) &&
			(i.Ready || c.ReadinessProbe == nil) && i.Failed == "" && !i.HookFailed
		if c.Role != podspec.Ephemeral {
			cs.Resources = &i.Applied
		}
	case r.ending() || !r.restarts(c, i):
		cs.State.Terminated = terminated(i)
		cs.Ready = c.Role == podspec.Init && i.ExitCode == 0
	default:
		cs.State.Waiting, cs.LastTerminationState.Terminated = r.waiting(c), terminated(i)
		if backOffLeft(c, i, now) > 0 {
			delay, _ := crashDelay(c, i)
			cs.State.Waiting = &corev1.ContainerStateWaiting{
				Reason:  reasonCrashLoop,
				Message: fmt.Sprintf("back-off %s restarting failed container=%s pod=%s_%s(%s)", delay, c.Name, r.Pod.Name, r.Pod.Namespace, r.Pod.UID),
			}
		}
	}
	return cs
}

func (r report) waiting(c podspec.Container) *corev1.ContainerStateWaiting {
	why, reason := r.Waiting[c.Name], reasonCreating
	if len(r.Pod.Spec.InitContainers) > 0 && c.Role != podspec.Ephemeral {
		reason = reasonInitializing
	}
	if r.Failure.Reason != "" { // It will not start now.
		why = r.Failure
	}
	return &corev1.ContainerStateWaiting{Reason: cmp.Or(why.Reason, reason), Message: why.Message}
}

func terminated(i *instance) *corev1.ContainerStateTerminated {
	t := &corev1.ContainerStateTerminated{
		ContainerID: idScheme + i.ID, ExitCode: i.ExitCode, Reason: "Error", Message: i.Message,
		StartedAt: apiTime(i.StartedAt), FinishedAt: apiTime(i.FinishedAt),
	}
	switch {
	case i.StartError != "":
		t.Reason, t.Message = reasonStartError, i.StartError
	case i.Message == lostMessage:
		t.Reason = reasonLost
	case i.ExitCode == 0: // It may have outlived the kill of a child.
		t.Reason = "Completed"
	case i.OOMKilled:
		t.Reason = reasonOOMKilled
	}
	return t
}

// apiTime drops what the API would, so that a status that was stored compares equal.
func apiTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

func (r report) setConditions(c conditions, unready []string) {
	sandbox := r.sandbox()
	wired := sandbox != nil && !r.ended() && (sandbox.ID == r.Wired || r.anyRunning())
	c.set(corev1.PodReadyToStartContainers, wired, verdict{})

	var waiting, containers verdict
	if names := r.incomplete(); len(names) > 0 {
		waiting = verdict{"ContainersNotInitialized", fmt.Sprintf("containers with incomplete status: %v", names)}
	}
	switch {
	case c.status.Phase == corev1.PodSucceeded:
		containers.Reason = "PodCompleted"
	case c.status.Phase == corev1.PodFailed:
		containers.Reason = "PodFailed"
	case len(unready) > 0:
		containers = verdict{"ContainersNotReady", fmt.Sprintf("containers with unready status: %v", unready)}
	}
	ready := containers
	for _, gate := range r.Pod.Spec.ReadinessGates {
		if ready.Reason == "" && !hasCondition(c.status, gate.ConditionType) {
			ready = verdict{"ReadinessGatesNotReady", fmt.Sprintf("the status of pod readiness gate %q is not \"True\"", gate.ConditionType)}
		}
	}
	c.set(corev1.PodInitialized, waiting.Reason == "", waiting)
	c.set(corev1.PodReady, ready.Reason == "", ready)
	c.set(corev1.ContainersReady, containers.Reason == "", containers)
	c.set(corev1.PodScheduled, true, verdict{})

	if r.Failure.Reason == reasonEvicted && r.disrupted() {
		c.set(corev1.DisruptionTarget, true, verdict{corev1.PodReasonTerminationByKubelet, r.Failure.Message})
	}
	c.setOrRemove(corev1.PodResizePending, r.ResizePending.Reason != "", r.ResizePending)
	var progress verdict
	if r.ResizeError != "" {
		progress = verdict{corev1.PodReasonError, r.ResizeError}
	}
	c.setOrRemove(corev1.PodResizeInProgress, r.resizing(), progress)
}

// disrupted tells an eviction for the node's sake from one for the pod's own excess, which a Job counts as a failure.
func (r report) disrupted() bool { return strings.HasPrefix(r.Failure.Message, NodePressurePrefix) }

func (r report) resizing() bool {
	for c := range podspec.Containers(r.Pod) {
		if i := r.latest(c.Name); i.running() && !r.ending() {
			if resized, _ := resizeOf(c, i.Applied); resized {
				return true
			}
		}
	}
	return false
}

func hasCondition(s *corev1.PodStatus, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(s.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
}

// conditions edits those of a status in place, and keeps each one's time until it turns.
type conditions struct {
	status     *corev1.PodStatus
	generation int64
	now        time.Time
}

func (c conditions) set(kind corev1.PodConditionType, holds bool, why verdict) {
	next := corev1.PodCondition{
		Type: kind, Status: corev1.ConditionFalse, Reason: why.Reason, Message: why.Message,
		ObservedGeneration: c.generation, LastTransitionTime: apiTime(c.now),
	}
	if holds {
		next.Status = corev1.ConditionTrue
	}
	for n, old := range c.status.Conditions {
		if old.Type == kind {
			if old.Status == next.Status {
				next.LastTransitionTime = old.LastTransitionTime
			}
			c.status.Conditions[n] = next
			return
		}
	}
	c.status.Conditions = append(c.status.Conditions, next)
}

func (c conditions) setOrRemove(kind corev1.PodConditionType, holds bool, why verdict) {
	if holds {
		c.set(kind, true, why)
	} else {
		c.status.Conditions = slices.DeleteFunc(c.status.Conditions, func(old corev1.PodCondition) bool { return old.Type == kind })
	}
}
