package scheduler

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
)

// A spread is one topology spread constraint, with the pods that it finds in each eligible domain.
type spread struct {
	corev1.TopologySpreadConstraint
	namespace string
	selector  labels.Selector
	self      int
	eligible  map[*node]bool
	counts    map[string]int
	// sorted holds the counts in order, from when they are needed until one changes.
	sorted []int
}

func (s *spread) selects(p *pod) bool {
	return p.Namespace == s.namespace && s.selector.Matches(labels.Set(p.Labels))
}

type spreads []*spread

func (a *attempt) newSpreads() (all spreads) {
	p := a.pod
	for _, c := range p.Spec.TopologySpreadConstraints {
		selector := narrow(control.Selector(c.LabelSelector), p, selection.In, c.MatchLabelKeys)
		s := &spread{TopologySpreadConstraint: c, eligible: map[*node]bool{}, counts: map[string]int{}, namespace: p.Namespace, selector: selector}
		if s.selects(p) {
			s.self = 1
		}
		for _, n := range a.nodes {
			if value, ok := n.Labels[c.TopologyKey]; ok && a.isEligible(n, c) {
				s.eligible[n], s.counts[value] = true, 0
			}
		}
		all = append(all, s)
	}
	return all
}

func (a *attempt) isEligible(n *node, c corev1.TopologySpreadConstraint) bool {
	for _, other := range a.pod.Spec.TopologySpreadConstraints {
		if _, ok := n.Labels[other.TopologyKey]; !ok && other.WhenUnsatisfiable == c.WhenUnsatisfiable {
			return false
		}
	}
	return (ptr.Deref(c.NodeAffinityPolicy, corev1.NodeInclusionPolicyHonor) == corev1.NodeInclusionPolicyIgnore || a.selects(n)) &&
		(ptr.Deref(c.NodeTaintsPolicy, corev1.NodeInclusionPolicyIgnore) == corev1.NodeInclusionPolicyIgnore || a.barringTaint(n) == nil)
}

func (all spreads) count(other *pod, n *node, delta int) {
	for _, s := range all {
		if s.eligible[n] && other.DeletionTimestamp == nil && s.selects(other) {
			s.counts[n.Labels[s.TopologyKey]] += delta
			s.sorted = nil
		}
	}
}

func (all spreads) objection(n *node) string {
	const reason = "node(s) didn't match pod topology spread constraints"
	for _, s := range all {
		if s.WhenUnsatisfiable != corev1.DoNotSchedule {
			continue
		}
		value, ok := n.Labels[s.TopologyKey]
		if !ok {
			return reason + " (missing required label)"
		}
		if s.counts[value]+s.self-s.fewest() > int(s.MaxSkew) {
			return reason
		}
	}
	return ""
}

func (s *spread) fewest() int {
	if len(s.counts) < int(ptr.Deref(s.MinDomains, 1)) {
		return 0
	}
	return s.inOrder()[0]
}

func (s *spread) inOrder() []int {
	if s.sorted == nil {
		s.sorted = slices.Sorted(maps.Values(s.counts))
	}
	return s.sorted
}

// crowding counts the pods that a pod would rather not join on a node.
func (all spreads) crowding(n *node) (total int) {
	for _, s := range all {
		switch {
		case s.WhenUnsatisfiable != corev1.ScheduleAnyway || len(s.counts) == 0:
		case s.eligible[n]:
			total += s.counts[n.Labels[s.TopologyKey]]
		default: // A node outside every domain must not look like an empty one.
			total += s.inOrder()[len(s.counts)-1]
		}
	}
	return total
}
