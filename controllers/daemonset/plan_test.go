package daemonset

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/podtest"
)

func node(name, spec string) *corev1.Node {
	return podtest.Parse[corev1.Node]("{metadata: {name: %s}, spec: {%s}}", name, spec)
}

func TestUpdateKeepsItsBoundsInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var surge, down int32
		if n := rapid.Int32Range(1, 3).Draw(t, "budget"); rapid.Bool().Draw(t, "surges") {
			surge = n
		} else {
			down = n
		}
		ds := podtest.Parse[appsv1.DaemonSet]("spec: {updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: %d, maxUnavailable: %d}}}", surge, down)
		var nodes []*corev1.Node
		for i := range rapid.IntRange(1, 6).Draw(t, "nodes") {
			nodes = append(nodes, node(fmt.Sprint("node-", i), ""))
		}
		var w podtest.World
		hash, count := "a", int32(len(nodes))
		reconcile := func(t *rapid.T) {
			p := decide(observe(ds, hash, nodes, w.Pods, podtest.Epoch))
			for _, name := range p.Create {
				w.Create(t, newPod(ds, hash, name))
			}
			w.Delete(p.Delete...)
		}
		settle := func() {
			for range 40 {
				reconcile(t)
				w.AdvanceAll()
			}
			if s := observe(ds, hash, nodes, w.Pods, podtest.Epoch).status(nil); s.UpdatedNumberScheduled != count || s.NumberAvailable != count || len(w.Pods) != len(nodes) {
				t.Fatalf("it settled at %+v", s)
			}
		}
		settle()
		hash = "b"
		t.Repeat(map[string]func(*rapid.T){
			"reconcile": reconcile,
			"advance":   func(t *rapid.T) { w.Advance(w.Pick(t)) },
			"edit":      func(t *rapid.T) { hash = rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "hash") },
			"": func(t *rapid.T) {
				served := map[string]bool{}
				for _, pod := range pods.Filter(w.Pods, pods.Availability{}.Has) {
					served[nodeOf(pod)] = true
				}
				if active := pods.Count(w.Pods, pods.Active); active > count+surge || int32(len(served)) < count-down || (surge == 0 && len(w.Pods) > len(nodes)) {
					t.Fatalf("%d pods exist, %d are active, and %d nodes are served", len(w.Pods), active, len(served))
				}
			},
		})
		settle()
	})
}

func TestTaintsDecideWhereADaemonStartsAndStays(t *testing.T) {
	ds := podtest.Parse[appsv1.DaemonSet]("spec: {updateStrategy: {type: OnDelete}}")
	nodes := []*corev1.Node{
		node("cordoned", "taints: [{key: node.kubernetes.io/unschedulable, effect: NoSchedule}]"),
		node("closed", "taints: [{key: a, effect: NoSchedule}]"),
		node("closed-since", "taints: [{key: a, effect: NoSchedule}]"),
		node("cleared", "taints: [{key: a, effect: NoExecute}]"),
		node("outdated", ""),
	}
	var owned []*corev1.Pod
	for _, name := range []string{"closed-since", "cleared", "outdated", "removed"} {
		pod := newPod(ds, "old", name)
		pod.Name, owned = name, append(owned, pod)
	}
	p := decide(observe(ds, "new", nodes, owned, podtest.Epoch))
	if diff := cmp.Diff([][]string{{"cordoned"}, {"removed", "cleared"}}, [][]string{p.Create, podtest.Names(p.Delete)}); diff != "" {
		t.Errorf("created and deleted (-want +got):\n%s", diff)
	}
}

func TestNewsWaitsNeitherInARolloutNorOfTheLastStartingPod(t *testing.T) {
	for _, test := range []struct {
		updated, ready int32
		waits          bool
	}{{updated: 50, ready: 48, waits: true}, {updated: 50, ready: 49}, {updated: 49, ready: 10}} {
		ds := &appsv1.DaemonSet{Status: appsv1.DaemonSetStatus{CurrentNumberScheduled: 50, UpdatedNumberScheduled: test.updated, NumberReady: test.ready}}
		if got := patience(ds, &corev1.Pod{}); (got > 0) != test.waits {
			t.Errorf("%+v: news waits %v", test, got)
		}
	}
}
