package controllers_test

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/wherrytest"
)

const sizedPod = "spec: {containers: [{name: main, image: web, resources: {requests: {cpu: %s}}}], %s}"

func unschedulable(mention string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		c := pods.Condition(pod, corev1.PodScheduled)
		return c.Reason == corev1.PodReasonUnschedulable && strings.Contains(c.Message, mention)
	}
}

func isOn(node string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node }
}

func TestPodIsScheduledOnceItsGateAndItsObstacleGo(t *testing.T) {
	s := newSpace(t)
	create[*corev1.Pod](s, "foreign", sizedPod, "1m", "schedulerName: other")
	create[*corev1.Pod](s, "picky", sizedPod, "1m", "schedulingGates: [{name: wait}], nodeSelector: {"+s.name+": here}")
	edit(s, "picky", func(pod *corev1.Pod) { pod.Spec.SchedulingGates = nil })
	await(s, "picky", "to say why", unschedulable("0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector."))
	edit(s, "node-3", func(node *corev1.Node) { node.Labels[s.name] = "here" })
	await(s, "picky", "to be bound", isOn("node-3"))
	await(s, "foreign", "to be left alone", isOn(""))
}

func TestHigherPriorityPreempts(t *testing.T) {
	s := newSpace(t)
	const where = "nodeSelector: {kubernetes.io/hostname: node-1}"
	create[*schedulingv1.PriorityClass](s, s.name, "value: 100")
	create[*corev1.Pod](s, "lesser", "{metadata: {finalizers: [%s]}, "+sizedPod+"}", hold, "10", where)
	s.awaitPods(1)
	create[*corev1.Pod](s, "equal", sizedPod, "10", where)
	await(s, "equal", "to wait", unschedulable("1 Insufficient cpu"))
	create[*corev1.Pod](s, "greater", sizedPod, "10", where+", priorityClassName: "+s.name)
	await(s, "greater", "to take the room", isOn("node-1"))
	await(s, "lesser", "to say why it went", func(pod *corev1.Pod) bool {
		return pods.Condition(pod, corev1.DisruptionTarget).Reason == corev1.PodReasonPreemptionByScheduler
	})
	s.must(s.api.DeleteAllOf(t.Context(), &corev1.Pod{}, client.InNamespace(s.name))) // The node is shared.
}

func TestNodesGetRangesAndTaintsAndLosePods(t *testing.T) {
	t.Parallel()
	s := newSpaceIn(t, wherrytest.Start(t, wherrytest.WithNodes(2)))
	rangeOf := func(name string) string {
		return await(s, name, "to get a range", func(node *corev1.Node) bool { return node.Spec.PodCIDR != "" }).Spec.PodCIDR
	}
	leaving := create[*corev1.Node](s, "leaving", "metadata: {finalizers: [%s]}", hold)
	held := rangeOf("leaving")
	s.delete(leaving)
	next := create[*corev1.Node](s, "next", "")
	if rangeOf("next") == held {
		t.Errorf("the range %s of a terminating node was given away", held)
	}
	edit(s, "leaving", func(node *corev1.Node) { node.Finalizers = nil })
	s.delete(next)

	const tolerating = "nodeName: node-1, tolerations: [{operator: Exists, effect: NoExecute, %s}]"
	create[*corev1.Pod](s, "brief", sizedPod, "1m", strings.Replace(tolerating, "%s", "tolerationSeconds: 1", 1))
	create[*corev1.Pod](s, "lasting", sizedPod, "1m", strings.Replace(tolerating, "%s", "", 1))
	setReady := func(name string, status corev1.ConditionStatus) {
		editStatus(s, name, func(node *corev1.Node) { node.Status.Conditions[0].Status = status })
	}
	effects := func() (effects []corev1.TaintEffect) {
		node, err := get[*corev1.Node](s, "node-1")
		s.must(err)
		for _, taint := range node.Spec.Taints {
			effects = append(effects, taint.Effect)
		}
		return slices.Sorted(slices.Values(effects))
	}
	setReady("node-1", corev1.ConditionFalse)
	awaitEqual(s, []corev1.TaintEffect{"NoExecute", "NoSchedule"}, effects)
	awaitGone[*corev1.Pod](s, "brief")
	await(s, "lasting", "to stay", pods.Active)

	setReady("node-2", corev1.ConditionFalse)
	awaitEqual(s, []corev1.TaintEffect{"NoSchedule"}, effects)
	setReady("node-1", corev1.ConditionTrue)
	awaitEqual(s, nil, effects)
}
