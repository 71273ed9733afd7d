package scheduler

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

// An eviction is a way to make room on one node.
type eviction struct {
	node    *node
	victims []*pod
	// harm is compared in order: budgets broken, the highest priority lost, pods lost.
	harm []int
}

// preempt returns the node on which removing pods of lower priority does least harm, or nil. Pods that
// are already leaving cost nothing, so a later pass finds the same room again and takes no more.
func (a *attempt) preempt() (*node, []*pod) {
	if ptr.Deref(a.pod.Spec.PreemptionPolicy, corev1.PreemptLowerPriority) == corev1.PreemptNever {
		return nil, nil
	}
	var best eviction
	for _, n := range a.nodes {
		if a.unsuited(n) != "" {
			continue
		}
		if e := a.makeRoom(n); e.node != nil && (best.node == nil || slices.Compare(e.harm, best.harm) < 0) {
			best = e
		}
	}
	return best.node, best.victims
}

// makeRoom takes every lesser pod off a node, then puts back as many as it can, the most valued first.
func (a *attempt) makeRoom(n *node) eviction {
	lesser := slices.DeleteFunc(slices.Clone(n.pods), func(p *pod) bool { return p.priority >= a.pod.priority })
	if len(lesser) == 0 {
		return eviction{}
	}
	takeOff := func(p *pod) { n.remove(p); a.count(p, n, -1) }
	putBack := func(p *pod) { n.add(p); a.count(p, n, +1) }
	for _, p := range lesser {
		takeOff(p)
	}
	possible := len(a.objections(n)) == 0

	slices.SortFunc(lesser, func(x, y *pod) int {
		return cmp.Or(cmp.Compare(y.priority, x.priority), control.OldestFirst(x.Pod, y.Pod))
	})
	guarded := a.guarded(lesser)
	rank := func(p *pod) int { return slices.Index([]bool{guarded[p], !a.leaving(p), true}, true) }
	slices.SortStableFunc(lesser, func(x, y *pod) int { return cmp.Compare(rank(x), rank(y)) })

	var victims []*pod
	for _, p := range lesser {
		if putBack(p); possible && len(a.objections(n)) > 0 {
			takeOff(p)
			victims = append(victims, p)
		}
	}
	broken, highest, lost := 0, math.MinInt, 0
	for _, p := range victims {
		putBack(p)
		if guarded[p] {
			broken++
		}
		if !a.leaving(p) {
			highest, lost = max(highest, int(p.priority)), lost+1
		}
	}
	if !possible {
		return eviction{}
	}
	return eviction{n, victims, []int{broken, highest, lost}}
}

// guarded returns the pods that their disruption budgets could not spare, if the last of them went first.
func (w *world) guarded(pods []*pod) map[*pod]bool {
	guarded, spent := map[*pod]bool{}, map[*policyv1.PodDisruptionBudget]int32{}
	for _, budget := range w.budgets {
		selector := control.Selector(budget.Spec.Selector)
		for _, p := range slices.Backward(pods) {
			if p.Namespace == budget.Namespace && !w.leaving(p) && selector.Matches(labels.Set(p.Labels)) {
				spent[budget]++
				guarded[p] = guarded[p] || spent[budget] > budget.Status.DisruptionsAllowed
			}
		}
	}
	return guarded
}
