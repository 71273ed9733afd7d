package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
)

// steadyAfter is how long a container must run before its last crash is history.
const steadyAfter = time.Minute

func (w *world) pod(pod *corev1.Pod) []Finding {
	switch {
	case pod.Status.Phase == corev1.PodSucceeded:
		return nil
	case pod.Status.Phase == corev1.PodFailed && pod.Status.Reason != "":
		return found(Failed, fmt.Sprintf("its node ended it (%s): %s", pod.Status.Reason, pod.Status.Message), "Change what is named there, and create the pod again.")
	case pod.Spec.NodeName == "":
		return either(w.references(pod), w.unscheduled(pod))
	}
	if findings := w.nodeOf(pod); len(findings) > 0 && !podinfo.Ended(pod) {
		return findings
	}
	var findings []Finding
	specs, statuses := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	for _, status := range statuses {
		if i := slices.IndexFunc(specs, func(c corev1.Container) bool { return c.Name == status.Name }); i >= 0 {
			findings = append(findings, w.container(container{pod, &specs[i], status})...)
		}
	}
	ready := conditionOf(pod, corev1.PodReady)
	if len(findings) > 0 || ready.Status == corev1.ConditionTrue {
		return findings
	}
	if ready.Reason == "ReadinessGatesNotReady" {
		return found(NotReady, ready.Message, "Start the controller that sets that condition, or remove the gate.")
	}
	if event := w.lastWarning(pod); event != nil && event.Reason != "FailedScheduling" {
		findings = found(CannotStart, event.Message, "Mend what is named there. The node keeps trying.")
	}
	return either(w.references(pod), findings, w.starting(pod))
}

func (w *world) starting(pod *corev1.Pod) []Finding {
	if event := w.lastEvent(pod, func(*corev1.Event) bool { return true }); event != nil && event.Reason == "Pulling" {
		return found(Starting, event.Message, waitFix)
	}
	for _, status := range pod.Status.InitContainerStatuses {
		if status.State.Running != nil && !status.Ready {
			findings := found(Starting, "the init container "+status.Name+" has not finished", "See what it waits for: "+kubectl(pod, "logs %s -c %s", pod.Name, status.Name))
			findings[0].logsOf = logSource{pod: pod.Name, container: status.Name}
			return findings
		}
	}
	return found(Starting, "it is still starting", waitFix)
}

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return pod.Status.Conditions[i]
	}
	return corev1.PodCondition{}
}

// nodeOf explains a pod's node if that is not ready, since the pod's own status then means little.
func (w *world) nodeOf(pod *corev1.Pod) []Finding {
	name := pod.Spec.NodeName
	if name != "" && w.lacks("Node", "", name) {
		return found(DeadNode, "its node "+name+" does not exist", "Correct spec.nodeName, or join that host.")
	}
	if node, ok := w.named[key{"Node", "", name}].(*corev1.Node); ok && !cluster.IsReady(node) {
		return w.explain(node)
	}
	return nil
}

func (w *world) unscheduled(pod *corev1.Pod) []Finding {
	switch {
	case len(pod.Spec.SchedulingGates) > 0:
		return found(Paused, "the scheduling gate "+pod.Spec.SchedulingGates[0].Name+" holds it", "Start the controller that removes the gate.")
	case pod.Spec.SchedulerName != corev1.DefaultSchedulerName:
		return found(NoNodeFits, "it waits for the scheduler "+pod.Spec.SchedulerName, "Run that scheduler, or remove spec.schedulerName.")
	}
	scheduled := conditionOf(pod, corev1.PodScheduled)
	if scheduled.Status != corev1.ConditionFalse {
		return w.starting(pod)
	}
	nodes := only(w.objects, func(*corev1.Node) bool { return true })
	if len(nodes) == 0 && !w.hidden["Node"] {
		return found(NoNodeFits, "the cluster has no node", "Run wherry up without --no-agent, or join a host.")
	}
	if findings := explainEach(w, nodes); len(findings) > 0 && !slices.ContainsFunc(nodes, cluster.IsReady) {
		return findings
	}
	var fixes []string
	for _, obstacle := range [][2]string{
		{"Insufficient", "Lower its resources.requests, or make room: kubectl describe nodes shows what is taken."},
		{"Too many pods", "Raise --max-pods, or join another host."},
		{"affinity", "Compare its nodeSelector and affinity with kubectl get nodes --show-labels."},
		{"taint", "Add a toleration, or remove the taint."},
		{"unschedulable", "Open the node again with kubectl uncordon."},
		{"free ports", "Choose another hostPort, or run fewer replicas."},
		{"spread", "Loosen its topologySpreadConstraints."},
	} {
		if strings.Contains(scheduled.Message, obstacle[0]) {
			fixes = append(fixes, obstacle[1])
		}
	}
	return found(NoNodeFits, "no node fits: "+scheduled.Message, cmp.Or(strings.Join(fixes, " "), "Change what is named there, or join another host."))
}

type container struct {
	pod    *corev1.Pod
	spec   *corev1.Container
	status corev1.ContainerStatus
}

func (w *world) container(c container) []Finding {
	state, last := c.status.State, c.status.LastTerminationState.Terminated
	switch {
	case state.Terminated != nil && state.Terminated.ExitCode == 0 && !c.restartsAlways():
		return nil
	case state.Terminated != nil:
		return w.exit(c, state.Terminated, false)
	case state.Waiting != nil && state.Waiting.Reason == "CrashLoopBackOff" && last != nil:
		return w.exit(c, last, true)
	case state.Waiting != nil:
		return w.waiting(c, state.Waiting)
	case state.Running != nil && last != nil && c.status.RestartCount > 1 && w.now.Sub(state.Running.StartedAt.Time) < steadyAfter:
		return w.exit(c, last, true)
	case state.Running != nil && !c.status.Ready:
		return w.probe(c, "Readiness", "Startup")
	}
	return nil
}

func (c container) restartsAlways() bool {
	if c.spec.RestartPolicy != nil {
		return *c.spec.RestartPolicy == corev1.ContainerRestartPolicyAlways
	}
	isInit := slices.ContainsFunc(c.pod.Spec.InitContainers, func(init corev1.Container) bool { return init.Name == c.spec.Name })
	return !isInit && c.pod.Spec.RestartPolicy == corev1.RestartPolicyAlways
}

func (w *world) waiting(c container, state *corev1.ContainerStateWaiting) []Finding {
	switch state.Reason {
	case "", "ContainerCreating", "PodInitializing":
		return nil
	case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName":
		fix := "Correct the name, add imagePullSecrets for a private registry, or build it on a server or on node " + c.pod.Spec.NodeName + "."
		if c.spec.ImagePullPolicy == corev1.PullAlways {
			fix += " An image that was built there needs imagePullPolicy: IfNotPresent, or a tag other than latest."
		}
		return found(MissingImage, fmt.Sprintf("container %s cannot get the image %s: %s", c.spec.Name, c.spec.Image, strings.TrimPrefix(state.Message, "back-off ")), fix)
	}
	return either(w.references(c.pod),
		found(CannotStart, fmt.Sprintf("container %s cannot start: %s", c.spec.Name, cmp.Or(state.Message, state.Reason)), "Mend what is named there. The node keeps trying."))
}

// probe explains a container by the latest failure of one of the given kinds of probe.
func (w *world) probe(c container, kinds ...string) []Finding {
	event := w.lastEvent(c.pod, func(e *corev1.Event) bool {
		return e.Reason == "Unhealthy" && strings.HasSuffix(e.InvolvedObject.FieldPath, "{"+c.spec.Name+"}") &&
			slices.ContainsFunc(kinds, func(kind string) bool { return strings.HasPrefix(e.Message, kind) })
	})
	message := "Readiness probe has not passed"
	if event != nil {
		message = strings.TrimSpace(event.Message)
	} else if !slices.Contains(kinds, "Readiness") || c.spec.ReadinessProbe == nil {
		return nil
	}
	return []Finding{{
		Reason: FailingProbe, Cause: fmt.Sprintf("container %s: %s", c.spec.Name, message), logsOf: logSource{pod: c.pod.Name, container: c.spec.Name},
		Fix: "Match the probe's port, path or command to what the program serves. If it is only slow, give the probe more time.",
	}}
}

func (w *world) exit(c container, end *corev1.ContainerStateTerminated, previous bool) []Finding {
	f := Finding{Reason: CrashLoop, logsOf: logSource{c.pod.Name, c.spec.Name, previous}, Cause: fmt.Sprintf("container %s keeps exiting with status %d", c.spec.Name, end.ExitCode)}
	f.Fix = "Its log should say why: " + kubectl(c.pod, "logs %s -c %s", c.pod.Name, c.spec.Name)
	if previous {
		f.Fix += " --previous"
	}
	if c.pod.Spec.RestartPolicy == corev1.RestartPolicyNever {
		f.Reason, f.Cause = Failed, fmt.Sprintf("container %s exited with status %d", c.spec.Name, end.ExitCode)
	}
	killed := w.lastEvent(c.pod, func(e *corev1.Event) bool {
		return e.Reason == "Killing" && strings.Contains(e.Message, "probe") && strings.HasSuffix(e.InvolvedObject.FieldPath, "{"+c.spec.Name+"}")
	})
	probed := w.probe(c, "Liveness", "Startup")
	switch limit := c.spec.Resources.Limits.Memory(); {
	case end.Reason == "OOMKilled" && !limit.IsZero():
		f.Reason, f.Cause = OutOfMemory, fmt.Sprintf("container %s was killed for using more than its %s of memory", c.spec.Name, limit)
		f.Fix = "Raise its resources.limits.memory, or make the program use less."
	case end.Reason == "OOMKilled":
		f.Reason, f.Cause = OutOfMemory, fmt.Sprintf("container %s was killed when node %s ran out of memory", c.spec.Name, c.pod.Spec.NodeName)
		f.Fix = "Set resources.requests.memory to what it needs, and limits on its neighbours."
	case end.Reason == "StartError":
		return found(CannotStart, fmt.Sprintf("container %s cannot start: %s", c.spec.Name, end.Message), "Check its command and mounts against the image.")
	case len(probed) > 0 && killed != nil && !timeOf(killed).Before(end.StartedAt.Time):
		probed[0].Cause += "; so it is restarted"
		probed[0].logsOf = f.logsOf
		return probed
	case end.ExitCode == 0:
		f.Fix = "Keep the program in the foreground. If it is meant to finish, run it as a Job."
	}
	return []Finding{f}
}

// references names the claims, Secrets and ConfigMaps that a pod needs and cannot have.
func (w *world) references(pod *corev1.Pod) []Finding {
	var findings []Finding
	for _, name := range claimsOf(pod) {
		if w.lacks("PersistentVolumeClaim", pod.Namespace, name) {
			findings = append(findings, found(MissingClaim, "it needs the PersistentVolumeClaim "+name+", which does not exist", "Create the claim, or correct claimName.")...)
		} else if claim := w.named[key{"PersistentVolumeClaim", pod.Namespace, name}]; claim != nil {
			findings = append(findings, w.explain(claim)...)
		}
	}
	var seen []key
	for _, k := range configurationOf(pod) {
		if w.lacks(k.kind, k.namespace, k.name) && !slices.Contains(seen, k) {
			seen = append(seen, k)
			reason, create := MissingConfigMap, "configmap"
			if k.kind == "Secret" {
				reason, create = MissingSecret, "secret generic"
			}
			findings = append(findings, found(reason, fmt.Sprintf("it needs the %s %s, which does not exist", k.kind, k.name),
				"Correct the name, or create it: "+kubectl(pod, "create %s %s --from-literal KEY=VALUE", create, k.name))...)
		}
	}
	return findings
}

func claimsOf(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, pod.Name+"-"+v.Name)
		}
	}
	return names
}

// configurationOf returns the Secrets and ConfigMaps without which a pod cannot start.
func configurationOf(pod *corev1.Pod) (needed []key) {
	need := func(kind, name string, optional *bool) {
		// A controller makes the CA's ConfigMap a moment after the namespace.
		if !ptr.Deref(optional, false) && name != cluster.RootCAConfigMap {
			needed = append(needed, key{kind, pod.Namespace, name})
		}
	}
	for _, v := range pod.Spec.Volumes {
		switch {
		case v.Secret != nil:
			need("Secret", v.Secret.SecretName, v.Secret.Optional)
		case v.ConfigMap != nil:
			need("ConfigMap", v.ConfigMap.Name, v.ConfigMap.Optional)
		case v.Projected != nil:
			for _, source := range v.Projected.Sources {
				if source.Secret != nil {
					need("Secret", source.Secret.Name, source.Secret.Optional)
				} else if source.ConfigMap != nil {
					need("ConfigMap", source.ConfigMap.Name, source.ConfigMap.Optional)
				}
			}
		}
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, from := range c.EnvFrom {
			if from.SecretRef != nil {
				need("Secret", from.SecretRef.Name, from.SecretRef.Optional)
			} else if from.ConfigMapRef != nil {
				need("ConfigMap", from.ConfigMapRef.Name, from.ConfigMapRef.Optional)
			}
		}
		for _, env := range c.Env {
			if from := ptr.Deref(env.ValueFrom, corev1.EnvVarSource{}); from.SecretKeyRef != nil {
				need("Secret", from.SecretKeyRef.Name, from.SecretKeyRef.Optional)
			} else if from.ConfigMapKeyRef != nil {
				need("ConfigMap", from.ConfigMapKeyRef.Name, from.ConfigMapKeyRef.Optional)
			}
		}
	}
	return needed
}
