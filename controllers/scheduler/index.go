package scheduler

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// A clue finds the pods on a node that may bear on another: those that have a label, or if demanded is set, those with
// a term of affinity that demands it. One without a label stands for all pods, or for the terms that demand none.
type clue struct {
	key, value string
	demanded   bool
}

// demandOf returns a label that every pod has which a selector selects, if there is one.
func demandOf(selector labels.Selector) clue {
	requirements, _ := selector.Requirements()
	for _, r := range requirements {
		if value, exact := selector.RequiresExactMatch(r.Key()); exact {
			return clue{key: r.Key(), value: value}
		}
	}
	return clue{}
}

// countOthers counts the pods that bear on the attempt: by the pod's own rules, or by theirs.
func (a *attempt) countOthers() {
	own, theirs := a.clues()
	allBear := slices.Contains(own, clue{})
	var found []*pod
	for _, n := range a.nodes {
		if found = found[:0]; allBear {
			found = append(found, n.pods...)
		} else if found = n.find(own, found); n.withAffinity > 0 {
			found = n.find(theirs, found)
		}
		for _, other := range found {
			a.count(other, n, +1)
		}
	}
}

func (a *attempt) clues() (own, theirs []clue) {
	for _, t := range a.pod.terms() {
		own = append(own, demandOf(t.selector))
	}
	for _, s := range a.spread {
		own = append(own, demandOf(s.selector))
	}
	if slices.ContainsFunc(a.volumes.claims, isForOnePod) {
		own = append(own, clue{})
	}
	theirs = []clue{{demanded: true}}
	for key, value := range a.pod.Labels {
		theirs = append(theirs, clue{key, value, true})
	}
	return own, theirs
}

// find adds the pods that the clues lead to, unless they are among those found. The index is made on first use,
// so a cluster without affinity or spread constraints has none.
func (n *node) find(clues []clue, found []*pod) []*pod {
	if n.index == nil && len(clues) > 0 {
		n.index = map[clue][]*pod{}
		for _, p := range n.pods {
			n.file(p)
		}
	}
	for _, c := range clues {
		for _, p := range n.index[c] {
			if !slices.Contains(found, p) {
				found = append(found, p)
			}
		}
	}
	return found
}

func (n *node) file(p *pod) {
	under := func(c clue) { n.index[c] = append(n.index[c], p) }
	for key, value := range p.Labels {
		under(clue{key: key, value: value})
	}
	for _, t := range p.terms() {
		c := demandOf(t.selector)
		c.demanded = true
		under(c)
	}
}
