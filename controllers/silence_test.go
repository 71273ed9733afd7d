package controllers_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/podtest"
	"wherry.dev/wherry/controllers/namespace"
	"wherry.dev/wherry/controllers/node"
	"wherry.dev/wherry/controllers/podgc"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/wherrytest"
)

func TestSilentNodeIsLostAndThenLosesItsPods(t *testing.T) {
	t.Parallel()
	config := wherrytest.Start(t, wherrytest.WithoutControllers(), wherrytest.WithNodes(1))
	ctx, cancel := context.WithCancel(t.Context())
	m, err := control.NewManager(ctx, config)
	if err != nil {
		t.Fatal(err)
	}
	clock := clocktesting.NewFakePassiveClock(time.Now())
	m.Clock = clock
	namespace.AddContents(m)
	node.AddLifecycle(m, cluster.IsDead)
	node.AddEviction(m)
	podgc.Add(m)
	var running sync.WaitGroup
	running.Go(func() {
		if err := m.Run(ctx, nil); err != nil {
			t.Error(err)
		}
	})
	defer running.Wait()
	defer cancel()

	s := newSpaceIn(t, config)
	silent := create[*corev1.Node](s, "silent", "status: {conditions: [{type: Ready, status: 'True'}]}")
	create[*corev1.Pod](s, "web", sizedPod, "1m", "nodeName: silent")
	editStatus(s, "web", func(pod *corev1.Pod) { podtest.SetReady(pod, true, clock.Now()) })
	// passes moves the clock in steps until a condition holds. Timers do not follow it, so each step is also a change.
	passes := func(step time.Duration, holds func(*corev1.Pod) bool) time.Duration {
		start := clock.Now()
		s.eventually(func() string {
			pod, err := get[*corev1.Pod](s, "web")
			if holds(pod) {
				return ""
			}
			s.must(err)
			clock.SetTime(clock.Now().Add(step))
			pod.Labels = map[string]string{"step": clock.Now().Format("150405")}
			_ = s.api.Update(t.Context(), pod) // A conflict is a change too.
			edit(s, "node-1", func(node *corev1.Node) { node.Annotations = pod.Labels })
			return "the pod is still " + pod.Status.String()
		})
		return clock.Since(start)
	}
	began := clock.Now()
	if took := passes(5*time.Second, func(pod *corev1.Pod) bool { return !pods.Ready(pod) }); took < 50*time.Second {
		t.Errorf("the node was given up after %v", took)
	}
	await(s, "silent", "to be tainted", func(node *corev1.Node) bool {
		return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeUnreachable && t.Effect == "NoExecute" })
	})
	await(s, "node-1", "to be untouched", func(node *corev1.Node) bool { return len(node.Spec.Taints) == 0 })
	// The pod's 300 s count from the taint, which may have come some steps before the pod was seen to be unready.
	if passes(30*time.Second, pods.Terminating); clock.Since(began) < 350*time.Second {
		t.Errorf("the pod was evicted %v after its node fell silent", clock.Since(began))
	}
	s.delete(silent)
	if took := passes(10*time.Second, func(pod *corev1.Pod) bool { return pod.UID == "" }); took < 40*time.Second {
		t.Errorf("the pod was removed after %v", took)
	}
}
