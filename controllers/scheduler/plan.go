package scheduler

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"

	"wherry.dev/wherry/controllers/internal/control"
)

// observed is all that bears on scheduling. A decision counts the waiting pods in on the nodes that it chooses.
type observed struct {
	Waiting    []*corev1.Pod
	Nodes      []*node
	Namespaces []*corev1.Namespace
	Claims     []*corev1.PersistentVolumeClaim
	Volumes    []*corev1.PersistentVolume
	Classes    []*storagev1.StorageClass
	Budgets    []*policyv1.PodDisruptionBudget
}

// A decision is what becomes of one waiting pod.
type decision struct {
	Pod *corev1.Pod

	// Node is where the pod goes. If it AwaitsVolumes, it only holds its place there until they are bound.
	Node          string
	AwaitsVolumes bool
	Volumes       []volumeChoice

	// Why says what keeps a pod without a node from having one.
	Why string
	// Nominated is the node on which the pod will fit once the Victims, and those of earlier passes, are gone.
	Nominated string
	Victims   []*corev1.Pod
}

func decide(seen observed) []decision {
	w := newWorld(seen)
	waiting := make([]*pod, len(seen.Waiting))
	for i, p := range seen.Waiting {
		waiting[i] = parse(p)
	}
	// Among equals, a pod for which room was made has the first right to it.
	slices.SortFunc(waiting, func(a, b *pod) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(b.Status.NominatedNodeName, a.Status.NominatedNodeName), control.OldestFirst(a.Pod, b.Pod))
	})
	decisions := make([]decision, len(waiting))
	for i, p := range waiting {
		decisions[i] = w.place(p)
	}
	return decisions
}

// place decides for one pod, and counts it in on its node for the pods that follow.
func (w *world) place(p *pod) decision {
	d := decision{Pod: p.Pod}
	if len(w.nodes) == 0 {
		d.Why = "no nodes available to schedule pods"
		return d
	}
	a, obstacle := newAttempt(w, p)
	if obstacle != "" {
		d.Why = fmt.Sprintf("0/%d nodes are available: %s.", len(w.nodes), obstacle)
		return d
	}
	feasible := make([]*node, 0, len(w.nodes))
	reasons := map[string]int{}
	for _, n := range w.nodes {
		objections := a.objections(n)
		if len(objections) == 0 {
			feasible = append(feasible, n)
		}
		for _, reason := range objections {
			reasons[reason]++
		}
	}
	if len(feasible) > 0 {
		n := a.best(feasible)
		d.Node, d.AwaitsVolumes = n.Name, a.volumes.awaited()
		d.Volumes, _ = a.volumes.choose(n)
		w.storage.reserve(d.Volumes, n)
		n.add(p)
		return d
	}
	d.Why = explain(len(w.nodes), reasons)
	if n, victims := a.preempt(); n != nil {
		d.Nominated = n.Name
		for _, victim := range victims {
			if !w.leaving(victim) {
				w.preempted[victim] = true
				d.Victims = append(d.Victims, victim.Pod)
			}
		}
		n.add(p)
	}
	return d
}

func explain(nodes int, reasons map[string]int) string {
	var parts []string
	for reason, count := range reasons {
		parts = append(parts, fmt.Sprintf("%d %s", count, reason))
	}
	slices.Sort(parts)
	return fmt.Sprintf("0/%d nodes are available: %s.", nodes, strings.Join(parts, ", "))
}
