package scheduler

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"wherry.dev/wherry/controllers/internal/pods"
)

// A pod that requests little or nothing still uses something.
var leastUse = amountsOf(corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("200Mi")})

// best picks among the nodes that fit. The pod's wishes weigh as they do in Kubernetes, and free room
// settles what they leave open.
func (a *attempt) best(feasible []*node) *node {
	if i := slices.IndexFunc(feasible, func(n *node) bool { return n.Name == a.pod.Status.NominatedNodeName }); i >= 0 || len(feasible) == 1 {
		return feasible[max(i, 0)]
	}
	siblings := a.siblings()
	scores, raw := make([]float64, len(feasible)), make([]int, len(feasible))
	for _, wish := range []struct {
		weight float64
		rate   func(*node) int
	}{
		{3, func(n *node) int { return -a.discouragingTaints(n) }},
		{2, a.preferredNodes()},
		{2, a.affinity.liking.on},
		{2, func(n *node) int { return -a.spread.crowding(n) - siblings(n) }},
	} {
		for i, n := range feasible {
			raw[i] = wish.rate(n)
		}
		lowest, highest := slices.Min(raw), slices.Max(raw)
		for i := range feasible {
			scores[i] += wish.weight * float64(raw[i]-lowest) / float64(max(highest-lowest, 1))
		}
	}
	for i, n := range feasible {
		scores[i] += a.freeShare(n)
	}
	return feasible[slices.Index(scores, slices.Max(scores))]
}

func (a *attempt) discouragingTaints(n *node) (count int) {
	for _, taint := range n.Spec.Taints {
		if taint.Effect == corev1.TaintEffectPreferNoSchedule && !pods.Tolerates(a.pod.Spec.Tolerations, taint) {
			count++
		}
	}
	return count
}

func (a *attempt) preferredNodes() func(*node) int {
	if affinity := a.pod.Spec.Affinity; affinity != nil && affinity.NodeAffinity != nil {
		if terms, err := nodeaffinity.NewPreferredSchedulingTerms(affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution); err == nil {
			return func(n *node) int { return int(terms.Score(n.Node)) }
		}
	}
	return func(*node) int { return 0 }
}

// freeShare returns how much of a node would be left, from 1 for all of it down toward 0.
func (a *attempt) freeShare(n *node) (share float64) {
	for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
		used := max(n.requested.of(name)+a.pod.requests.of(name), leastUse.of(name)*int64(len(n.pods)+1))
		share += 1 / (1 + float64(used)/float64(max(n.allocatable.of(name), 1))) / 2
	}
	return share
}
