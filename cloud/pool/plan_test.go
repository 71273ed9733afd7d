package pool

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"

	"wherry.dev/wherry/apis/v1alpha1"
)

func TestAnyPoolSettlesWithoutLosingCapacityOrData(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		replicas, made := rapid.IntRange(0, 4).Draw(t, "replicas"), 0
		name := func() string { made++; return fmt.Sprint("m", made) }
		members := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) member {
			return member{
				current: rapid.Bool().Draw(t, "current"), ready: rapid.Bool().Draw(t, "ready"), broken: rapid.IntRange(0, 5).Draw(t, "broken") == 0,
				holds: rapid.SampledFrom([]string{"", "", "", "data"}).Draw(t, "holds"), tenants: rapid.IntRange(0, 2).Draw(t, "tenants"),
			}
		}), 0, 6).Draw(t, "members")
		for i := range members {
			members[i].name = name()
		}
		ready := func() int { return count(members, func(m member) bool { return m.live() && m.ready }) }
		most := max(count(members, member.live), replicas+1)
		for step := 0; ; step++ {
			p, floor := decide(replicas, members), min(ready(), replicas)
			for i := range members {
				if m := &members[i]; slices.Contains(p.Delete, m.name) {
					if m.deleting = true; m.holds != "" {
						t.Fatalf("it deletes %+v", m)
					}
				}
			}
			for range p.Create {
				members = append(members, member{name: name(), current: true})
			}
			if ready() < floor || count(members, member.live) > most || step > 100 {
				t.Fatalf("step %d, %+v, leaves %+v", step, p, members)
			}
			// One machine finishes booting or draining.
			busy := slices.DeleteFunc(slices.Clone(members), func(m member) bool { return !m.deleting && (m.ready || m.broken) })
			if len(busy) == 0 {
				break
			}
			i := slices.Index(members, rapid.SampledFrom(busy).Draw(t, "next"))
			if members[i].ready = true; members[i].deleting {
				members = slices.Delete(members, i, i+1)
			}
		}
		held := count(members, func(m member) bool { return m.live() && m.holds != "" })
		if count(members, member.live) != max(replicas, held) || slices.ContainsFunc(members, func(m member) bool { return m.holds == "" && (!m.current || m.broken) }) {
			t.Fatalf("it settles at %+v", members)
		}
	})
}

func TestDecide(t *testing.T) {
	busy, wreck := member{name: "busy", current: true, ready: true, tenants: 1}, member{deleting: true}
	for name, tc := range map[string]struct {
		replicas int
		members  []member
		want     string
	}{
		"the idle one goes, and not one that has just emptied": {
			1, []member{{name: "a", current: true, ready: true, idle: true}, {name: "b", current: true, ready: true}}, "{0 [a]}",
		},
		"one that stays for its data does not stop a rollout": {1, []member{{ready: true}, {ready: true, deleting: true, holds: "data"}}, "{1 []}"},
		"one that is going is replaced at once":               {2, []member{busy, wreck}, "{1 []}"},
		"those that will not go do not pile up":               {2, []member{busy, wreck, wreck, wreck, wreck}, "{0 []}"},
	} {
		if got := fmt.Sprint(decide(tc.replicas, tc.members)); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestResize(t *testing.T) {
	busy, empty, idle, booting := member{ready: true, tenants: 1}, member{ready: true}, member{ready: true, idle: true}, member{booting: true}
	holding := member{ready: true, tenants: 1, holds: "data"}
	for name, tc := range map[string]struct {
		members                []member
		replicas, needed, want int
	}{
		"grows for pods":                       {[]member{busy}, 1, 2, 3},
		"not beyond its bound":                 {[]member{busy}, 1, 9, 4},
		"not while one boots":                  {[]member{busy, booting}, 2, 1, 2},
		"not for pods that refuse a node":      {[]member{busy, idle}, 2, 1, 2},
		"also if more hold data than it wants": {[]member{holding, holding}, 1, 1, 3},
		"shrinks by the idle":                  {[]member{busy, idle, empty}, 3, 0, 2},
		"also while one cannot be made":        {[]member{busy, idle, booting}, 3, 0, 2},
		"not twice for one that has yet to go": {[]member{busy, busy, idle}, 2, 0, 2},
		"not below its bound":                  {[]member{idle, idle}, 2, 0, 1},
		"rises to its bound with no pressure":  {nil, 0, 0, 1},
	} {
		if got := resize(tc.replicas, v1alpha1.Autoscale{Min: 1, Max: 4}, tc.members, tc.needed); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

func TestAPodForOneNodeFitsNoNewOne(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchFields: []corev1.NodeSelectorRequirement{{Key: "metadata.name", Operator: corev1.NodeSelectorOpIn, Values: []string{"full"}}},
		}}},
	}}}}
	if fits(pod, blankNode(&v1alpha1.MachinePool{}, nil)) {
		t.Error("a pool would grow for it")
	}
}

func TestPodsArePackedOntoNodesOfTheKnownSize(t *testing.T) {
	var pods []*corev1.Pod
	for _, cpu := range []string{"3", "3", "1", "1", "2"} {
		pods = append(pods, &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(cpu)}},
		}}}})
	}
	sized := &corev1.Node{Status: corev1.NodeStatus{Allocatable: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4"), corev1.ResourcePods: resource.MustParse("9")}}}
	if known, unknown := nodesFor(pods, sized), nodesFor(pods, &corev1.Node{}); known != 3 || unknown != 1 {
		t.Errorf("got %d nodes, and %d of unknown size, want 3 and 1", known, unknown)
	}
}
