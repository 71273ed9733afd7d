package core

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apiserver/table"
	"wherry.dev/wherry/internal/podinfo"
)

func podRow(pod *corev1.Pod) table.Row {
	// The containers that count are those which run for the pod's whole life.
	lasting := slices.Clone(pod.Status.ContainerStatuses)
	total := len(pod.Spec.Containers)
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; podinfo.IsSidecar(c) {
			total++
			lasting = append(lasting, initStatus(pod, c.Name))
		}
	}
	ready := 0
	for _, status := range lasting {
		if status.Ready && status.State.Running != nil {
			ready++
		}
	}
	restarted := lasting
	if initProgress(pod) != "" && !podIs(pod, corev1.PodInitialized) {
		restarted = pod.Status.InitContainerStatuses
	}
	return table.Row{
		table.Name(pod),
		table.Textf("Ready", "%d/%d", ready, total),
		table.Text("Status", podSummary(pod)),
		table.Text("Restarts", restartSummary(restarted)),
		table.Age(pod),
		table.OrNone("IP", pod.Status.PodIP).Wide(),
		table.OrNone("Node", pod.Spec.NodeName).Wide(),
		table.OrNone("Nominated Node", pod.Status.NominatedNodeName).Wide(),
		table.OrNone("Readiness Gates", gateSummary(pod)).Wide(),
	}
}

// podSummary is the one word that says most about a pod's state.
func podSummary(pod *corev1.Pod) string {
	if pod.DeletionTimestamp != nil && !podinfo.Ended(pod) {
		return "Terminating"
	}
	if scheduled := podCondition(pod, corev1.PodScheduled); scheduled != nil && scheduled.Reason == corev1.PodReasonSchedulingGated {
		return scheduled.Reason
	}
	progress := initProgress(pod)
	if progress != "" && !podIs(pod, corev1.PodInitialized) {
		return progress
	}
	var summary, failure string
	running := false
	for _, status := range pod.Status.ContainerStatuses {
		summary = cmp.Or(summary, stateReason(status.State))
		running = running || (status.Ready && status.State.Running != nil)
		if ended := status.State.Terminated; ended != nil && ended.ExitCode != 0 {
			failure = cmp.Or(failure, stateReason(status.State))
		}
	}
	switch {
	case summary != "Completed":
		return cmp.Or(summary, progress, pod.Status.Reason, string(pod.Status.Phase))
	case running && podIs(pod, corev1.PodReady):
		return "Running"
	case running:
		return cmp.Or(failure, "NotReady")
	default:
		return cmp.Or(failure, summary)
	}
}

// initProgress describes the first init container that is not done, if there is one.
func initProgress(pod *corev1.Pod) string {
	if len(pod.Status.InitContainerStatuses) == 0 {
		return ""
	}
	for i := range pod.Spec.InitContainers {
		c := &pod.Spec.InitContainers[i]
		status := initStatus(pod, c.Name)
		if ended := status.State.Terminated; ended != nil && ended.ExitCode == 0 {
			continue
		}
		if podinfo.IsSidecar(c) && status.Started != nil && *status.Started {
			continue
		}
		if reason := stateReason(status.State); reason != "" && reason != "PodInitializing" {
			return "Init:" + reason
		}
		return fmt.Sprintf("Init:%d/%d", i, len(pod.Spec.InitContainers))
	}
	return ""
}

func initStatus(pod *corev1.Pod, name string) corev1.ContainerStatus {
	for _, status := range pod.Status.InitContainerStatuses {
		if status.Name == name {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

func stateReason(state corev1.ContainerState) string {
	switch ended := state.Terminated; {
	case state.Waiting != nil:
		return state.Waiting.Reason
	case ended == nil:
		return ""
	case ended.Signal != 0:
		return cmp.Or(ended.Reason, fmt.Sprintf("Signal:%d", ended.Signal))
	default:
		return cmp.Or(ended.Reason, fmt.Sprintf("ExitCode:%d", ended.ExitCode))
	}
}

func restartSummary(statuses []corev1.ContainerStatus) string {
	count := 0
	var last time.Time
	for _, status := range statuses {
		count += int(status.RestartCount)
		if ended := status.LastTerminationState.Terminated; ended != nil && ended.FinishedAt.After(last) {
			last = ended.FinishedAt.Time
		}
	}
	if count == 0 || last.IsZero() {
		return strconv.Itoa(count)
	}
	return fmt.Sprintf("%d (%s ago)", count, table.Since(last))
}

func gateSummary(pod *corev1.Pod) string {
	if len(pod.Spec.ReadinessGates) == 0 {
		return ""
	}
	open := 0
	for _, gate := range pod.Spec.ReadinessGates {
		if podIs(pod, gate.ConditionType) {
			open++
		}
	}
	return fmt.Sprintf("%d/%d", open, len(pod.Spec.ReadinessGates))
}
