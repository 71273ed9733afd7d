package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/podinfo"
)

func (w *world) causes(obj object) []Finding {
	if obj.GetDeletionTimestamp() != nil {
		return w.deletion(obj)
	}
	switch o := obj.(type) {
	case *corev1.Pod:
		return w.pod(o)
	case *corev1.Node:
		return w.node(o)
	case *corev1.PersistentVolumeClaim:
		return w.claim(o)
	case *corev1.Service:
		return w.service(o)
	case *networkingv1.Ingress:
		return w.ingress(o)
	case *appsv1.Deployment:
		return w.deployment(o)
	case *appsv1.ReplicaSet:
		return w.replicas(o, ptr.Deref(o.Spec.Replicas, 1))
	case *corev1.ReplicationController:
		return w.replicas(o, ptr.Deref(o.Spec.Replicas, 1))
	case *appsv1.StatefulSet:
		return w.replicas(o, ptr.Deref(o.Spec.Replicas, 1))
	case *appsv1.DaemonSet:
		return w.replicas(o, o.Status.DesiredNumberScheduled)
	case *batchv1.Job:
		return w.job(o)
	case *batchv1.CronJob:
		return w.cronJob(o)
	case *unstructured.Unstructured:
		return w.custom(o)
	}
	return nil
}

// either returns the first of several explanations that has anything to say.
func either(explanations ...[]Finding) []Finding {
	for _, findings := range explanations {
		if len(findings) > 0 {
			return findings
		}
	}
	return nil
}

func (w *world) deployment(d *appsv1.Deployment) []Finding {
	findings := explainEach(w, w.owned[d.UID])
	switch {
	case len(findings) > 0 || d.Status.UpdatedReplicas >= ptr.Deref(d.Spec.Replicas, 1):
		return findings
	case d.Spec.Paused:
		return found(Paused, "its rollout is paused", "Resume it: "+kubectl(d, "rollout resume %s", nameOf(d)))
	}
	return either(w.cannotCreate(d, "ReplicaSetCreateError"), found(Starting, "its rollout is under way", waitFix))
}

const waitFix = "Wait a moment, and ask again."

// replicas explains a controller that keeps a number of pods. Those that ended matter only if they were not replaced.
func (w *world) replicas(owner object, want int32) []Finding {
	live := only(w.owned[owner.GetUID()], func(p *corev1.Pod) bool { return !podinfo.Ended(p) && p.DeletionTimestamp == nil })
	findings := explainEach(w, live)
	if len(live) >= int(want) {
		return findings
	}
	return either(
		append(findings, w.cannotCreate(owner, "FailedCreate")...),
		explainEach(w, w.owned[owner.GetUID()]),
		found(Starting, fmt.Sprintf("%d of its %d pods exist", len(live), want), waitFix),
	)
}

func (w *world) cannotCreate(owner object, reason string) []Finding {
	event := w.lastWarning(owner, reason)
	if event == nil {
		return nil
	}
	message := event.Message
	if _, after, ok := strings.Cut(message, "is forbidden: "); ok {
		message = after
	}
	switch {
	case strings.Contains(message, "exceeded quota"):
		return found(Quota, "a quota stops new pods: "+message, "Ask for less, or raise the quota: "+kubectl(owner, "describe resourcequota"))
	case strings.Contains(message, "failed quota"):
		return found(Quota, "a quota stops new pods: "+message, "Set those resources on each container, or add a LimitRange with defaults.")
	}
	return found(CannotCreate, "the server refuses what it creates: "+message, "Make what is named there, or change the template: "+kubectl(owner, "edit %s", nameOf(owner)))
}

func (w *world) job(job *batchv1.Job) []Finding {
	condition := func(kind batchv1.JobConditionType) int {
		return slices.IndexFunc(job.Status.Conditions, func(c batchv1.JobCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
	}
	if condition(batchv1.JobComplete) >= 0 {
		return nil
	}
	if condition(batchv1.JobSuspended) >= 0 {
		return found(Paused, "it is suspended", "Resume it: "+kubectl(job, `patch %s -p '{"spec":{"suspend":false}}'`, nameOf(job)))
	}
	findings := explainEach(w, w.owned[job.UID])
	if i := condition(batchv1.JobFailed); i >= 0 {
		return either(findings, found(Failed, "it has failed: "+job.Status.Conditions[i].Message, "Mend the cause or raise that limit, and create the Job again."))
	}
	if job.Status.Active == 0 {
		return either(findings, w.cannotCreate(job, "FailedCreate"))
	}
	return findings
}

// cronJob goes by the latest run.
func (w *world) cronJob(cron *batchv1.CronJob) []Finding {
	var since time.Time
	var findings []Finding
	if jobs := w.owned[cron.UID]; len(jobs) > 0 {
		latest := slices.MaxFunc(jobs, func(a, b object) int { return a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time) })
		since, findings = latest.GetCreationTimestamp().Time, w.explain(latest)
	}
	if event := w.lastWarning(cron); event != nil && timeOf(event).After(since) {
		return either(findings, found(CannotCreate, event.Message, "Change it: "+kubectl(cron, "edit %s", nameOf(cron))))
	}
	return findings
}

// custom explains a kind that only its own controller understands, by what it owns and its conditions.
func (w *world) custom(obj *unstructured.Unstructured) []Finding {
	if findings := explainEach(w, w.owned[obj.GetUID()]); len(findings) > 0 {
		return findings
	}
	conditions, _, _ := unstructured.NestedSlice(obj.Object, "status", "conditions")
	for _, item := range conditions {
		c, _ := item.(map[string]any)
		text := func(field string) string { value, _ := c[field].(string); return value }
		if slices.Contains([]string{"Ready", "Available", "Established", "ScalingActive"}, text("type")) && text("status") != string(metav1.ConditionTrue) {
			return found(NotReady, fmt.Sprintf("its condition %s is %s: %s", text("type"), text("status"), cmp.Or(text("message"), text("reason"), "no reason is given")),
				"See its Events, and the log of its controller: "+kubectl(obj, "describe %s", nameOf(obj)))
		}
	}
	return nil
}

func (w *world) node(node *corev1.Node) []Finding {
	if len(node.Status.Conditions) == 0 {
		return found(DeadNode, fmt.Sprintf("node %s has not reported since it was created, %s ago", node.Name, w.since(node.CreationTimestamp.Time)),
			"Join that host with wherry join, or kubectl delete node "+node.Name)
	}
	var findings []Finding
	for _, c := range node.Status.Conditions {
		switch {
		case c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown:
			return found(DeadNode, fmt.Sprintf("node %s has been silent for at least %s", node.Name, w.since(c.LastTransitionTime.Time)),
				"Start Wherry on that host, and run wherry doctor there. If the host is gone for good: kubectl delete node "+node.Name)
		case c.Type == corev1.NodeReady && c.Status == corev1.ConditionFalse:
			return found(NodeTrouble, fmt.Sprintf("node %s is not ready: %s", node.Name, c.Message), "Run wherry doctor on that host.")
		case strings.HasSuffix(string(c.Type), "Pressure") && c.Status == corev1.ConditionTrue:
			findings = append(findings, found(NodeTrouble, fmt.Sprintf("node %s has %s, and evicts pods: %s", node.Name, c.Type, c.Message),
				"Free some on that host, or move pods away.")...)
		}
	}
	return findings
}

func (w *world) since(t time.Time) string { return duration.HumanDuration(max(w.now.Sub(t), 0)) }

func (w *world) claim(claim *corev1.PersistentVolumeClaim) []Finding {
	fix := "Compare the claim with kubectl get storageclass,persistentvolume, and create it again if it is wrong."
	switch claim.Status.Phase {
	case corev1.ClaimBound:
		return nil
	case corev1.ClaimLost:
		return found(UnboundClaim, "its volume "+claim.Spec.VolumeName+" no longer exists", "Create that PersistentVolume again, or replace the claim.")
	}
	// A claim that waits for its first pod is as it should be.
	if event := w.lastEvent(claim, func(e *corev1.Event) bool { return e.Reason != "WaitForFirstConsumer" }); event != nil && event.Reason != "ProvisioningSucceeded" {
		return found(UnboundClaim, "it has no volume: "+event.Message, fix)
	}
	return nil
}
