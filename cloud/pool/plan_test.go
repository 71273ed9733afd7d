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

func TestResize(t *testing.T) {
	busy, empty, booting := member{ready: true, tenants: 1}, member{ready: true}, member{booting: true}
	for name, tc := range map[string]struct {
		members []member
		demand  demand
		want    int
	}{
		"grows for pods":                      {[]member{busy}, demand{needed: 2}, 3},
		"not beyond its bound":                {[]member{busy}, demand{needed: 9}, 4},
		"not while one boots":                 {[]member{busy, booting}, demand{needed: 1}, 2},
		"not for pods that refuse a node":     {[]member{busy, empty}, demand{needed: 1, idle: 1}, 2},
		"shrinks by the idle":                 {[]member{busy, empty, empty}, demand{idle: 1}, 2},
		"not below its bound":                 {[]member{empty, empty}, demand{idle: 2}, 1},
		"rises to its bound with no pressure": {nil, demand{}, 1},
	} {
		if got := resize(len(tc.members), v1alpha1.Autoscale{Min: 1, Max: 4}, tc.members, tc.demand); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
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
