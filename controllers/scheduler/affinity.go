package scheduler

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"wherry.dev/wherry/controllers/internal/control"
)

// A term is a parsed term of affinity between pods.
type term struct {
	topologyKey       string
	selector          labels.Selector
	namespaces        []string
	namespaceSelector labels.Selector
	weight            int
}

func (p *pod) parseAffinity() {
	parseTerm := func(t corev1.PodAffinityTerm, weight int32) term {
		if len(t.Namespaces) == 0 && t.NamespaceSelector == nil {
			t.Namespaces = []string{p.Namespace}
		}
		selector := narrow(narrow(control.Selector(t.LabelSelector), p, selection.In, t.MatchLabelKeys), p, selection.NotIn, t.MismatchLabelKeys)
		return term{t.TopologyKey, selector, t.Namespaces, control.Selector(t.NamespaceSelector), int(weight)}
	}
	parseAll := func(required []corev1.PodAffinityTerm, preferred []corev1.WeightedPodAffinityTerm, sign int32) (terms []term) {
		for _, t := range required {
			terms = append(terms, parseTerm(t, 0))
		}
		for _, t := range preferred {
			p.prefer = append(p.prefer, parseTerm(t.PodAffinityTerm, sign*t.Weight))
		}
		return terms
	}
	if p.Spec.Affinity == nil {
		return
	}
	if a := p.Spec.Affinity.PodAffinity; a != nil {
		p.attract = parseAll(a.RequiredDuringSchedulingIgnoredDuringExecution, a.PreferredDuringSchedulingIgnoredDuringExecution, +1)
	}
	if a := p.Spec.Affinity.PodAntiAffinity; a != nil {
		p.repel = parseAll(a.RequiredDuringSchedulingIgnoredDuringExecution, a.PreferredDuringSchedulingIgnoredDuringExecution, -1)
	}
}

func (p *pod) terms() []term { return slices.Concat(p.attract, p.repel, p.prefer) }

func (p *pod) hasAffinity() bool { return len(p.attract)+len(p.repel)+len(p.prefer) > 0 }

// narrow adds to a selector the values that a pod has for some label keys.
func narrow(selector labels.Selector, p *pod, op selection.Operator, keys []string) labels.Selector {
	for _, key := range keys {
		if value, ok := p.Labels[key]; ok {
			if r, err := labels.NewRequirement(key, op, []string{value}); err == nil {
				selector = selector.Add(*r)
			}
		}
	}
	return selector
}

func (w *world) matches(t term, p *pod) bool {
	return t.selector.Matches(labels.Set(p.Labels)) &&
		(slices.Contains(t.namespaces, p.Namespace) || t.namespaceSelector.Matches(w.namespaces[p.Namespace]))
}

// A domain is the nodes that share the value of a label.
type domain struct{ key, value string }

// A tally is a number for each domain.
type tally map[domain]int

func (t tally) add(key string, n *node, delta int) {
	if value, ok := n.Labels[key]; ok {
		d := domain{key, value}
		if t[d] += delta; t[d] == 0 {
			delete(t, d)
		}
	}
}

// on sums over the domains that a node is in.
func (t tally) on(n *node) (total int) {
	if len(t) > 0 {
		for key, value := range n.Labels {
			total += t[domain{key, value}]
		}
	}
	return total
}

// affinity counts the pods that bear on where one pod may go.
type affinity struct {
	w   *world
	pod *pod
	// wanted and shunned are by the pod's own terms, and hostile by those of the others.
	wanted, shunned, hostile tally
	liking                   tally
}

func newAffinity(w *world, p *pod) *affinity {
	return &affinity{w, p, tally{}, tally{}, tally{}, tally{}}
}

func (a *affinity) wants(other *pod) bool {
	return !slices.ContainsFunc(a.pod.attract, func(t term) bool { return !a.w.matches(t, other) })
}

func (a *affinity) count(other *pod, n *node, delta int) {
	if a.wants(other) {
		for _, t := range a.pod.attract {
			a.wanted.add(t.topologyKey, n, delta)
		}
	}
	note := func(into tally, terms []term, subject *pod) {
		for _, t := range terms {
			if a.w.matches(t, subject) {
				into.add(t.topologyKey, n, delta*cmp.Or(t.weight, 1))
			}
		}
	}
	note(a.shunned, a.pod.repel, other)
	note(a.hostile, other.repel, a.pod)
	note(a.liking, a.pod.prefer, other)
	note(a.liking, other.prefer, a.pod)
	note(a.liking, other.attract, a.pod)
}

func (a *affinity) objection(n *node) string {
	// The first of a group of pods that want each other has to go somewhere.
	first := len(a.wanted) == 0 && a.wants(a.pod)
	for _, t := range a.pod.attract {
		if value, ok := n.Labels[t.topologyKey]; !ok || (!first && a.wanted[domain{t.topologyKey, value}] == 0) {
			return "node(s) didn't match pod affinity rules"
		}
	}
	switch {
	case a.shunned.on(n) > 0:
		return "node(s) didn't match pod anti-affinity rules"
	case a.hostile.on(n) > 0:
		return "node(s) didn't satisfy existing pods anti-affinity rules"
	}
	return ""
}
