package daemonset

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

type observed struct {
	*appsv1.DaemonSet
	posts []*post
	// strays belong on no node, or double another pod.
	strays    []*corev1.Pod
	available pods.Availability
}

// A post is one node, with the DaemonSet's pods there.
type post struct {
	node string
	// A node that is not wanted may still keep the pod that it has, as under a NoSchedule taint.
	wanted, mayKeep bool
	// old and fresh are active, and either may be nil. The spent ones have ended or are terminating.
	old, fresh *corev1.Pod
	spent      []*corev1.Pod
}

// A plan is the next move toward the spec. The zero plan means there is nothing to do.
type plan struct {
	Create    []string
	Delete    []*corev1.Pod
	RecheckIn time.Duration
}

func observe(ds *appsv1.DaemonSet, hash string, nodes []*corev1.Node, owned []*corev1.Pod, now time.Time) observed {
	seen := observed{DaemonSet: ds, available: pods.Availability{MinReadySeconds: ds.Spec.MinReadySeconds, Now: now}}
	spec := &ds.Spec.Template.Spec
	selector, tolerations := nodeaffinity.NewRequiredNodeAffinity(spec.NodeSelector, spec.Affinity), tolerationsOf(spec)
	byNode := map[string]*post{}
	for _, node := range slices.SortedFunc(slices.Values(nodes), control.ByName) {
		selected, _ := selector.Match(node)
		p := &post{node: node.Name}
		p.mayKeep = selected && (spec.NodeName == "" || spec.NodeName == node.Name) && pods.Untolerated(tolerations, node, corev1.TaintEffectNoExecute) == nil
		p.wanted = p.mayKeep && pods.Untolerated(tolerations, node, corev1.TaintEffectNoSchedule) == nil
		seen.posts, byNode[node.Name] = append(seen.posts, p), p
	}
	for _, pod := range slices.SortedFunc(slices.Values(owned), control.OldestFirst) {
		switch p := byNode[nodeOf(pod)]; {
		case p != nil && !pods.Active(pod):
			p.spent = append(p.spent, pod)
		case p != nil && hashOf(pod) == hash && p.fresh == nil:
			p.fresh = pod
		case p != nil && hashOf(pod) != hash && p.old == nil:
			p.old = pod
		case pod.DeletionTimestamp == nil:
			seen.strays = append(seen.strays, pod)
		}
	}
	return seen
}

func decide(seen observed) plan {
	p := plan{Delete: slices.Clone(seen.strays)}
	remove := func(candidates ...*corev1.Pod) {
		p.Delete = append(p.Delete, pods.Filter(candidates, func(pod *corev1.Pod) bool { return pod != nil })...)
	}
	rolling, surge, down := seen.budgets()
	room, spare := surge, down
	for _, at := range seen.posts {
		if at.fresh != nil && at.old != nil {
			room--
		}
		if at.wanted && !seen.has(at.old) && !seen.has(at.fresh) {
			spare--
		}
	}
	for _, at := range seen.posts {
		for _, pod := range pods.Filter(at.spent, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil }) {
			if wait := pods.ReplacementPause(pod, seen.available.Now); wait > 0 {
				p.RecheckIn = control.Sooner(p.RecheckIn, wait)
			} else {
				remove(pod)
			}
		}
		switch {
		case !at.mayKeep:
			remove(at.old, at.fresh)
		case at.old == nil:
			// Without surge, a daemon must be able to count on having its node to itself.
			if at.wanted && at.fresh == nil && (len(at.spent) == 0 || (surge > 0 && pods.Count(at.spent, pods.Terminating) == int32(len(at.spent)))) {
				p.Create = append(p.Create, at.node)
			}
		case at.fresh != nil:
			if surge == 0 || seen.has(at.fresh) || !seen.has(at.old) {
				remove(at.old)
			}
		case !rolling:
		case !at.wanted || !seen.has(at.old):
			remove(at.old)
		case room > 0 && len(at.spent) == 0:
			p.Create, room = append(p.Create, at.node), room-1
		case spare > 0 && surge == 0:
			remove(at.old)
			spare--
		}
	}
	p.Create = p.Create[:min(len(p.Create), pods.Burst)]
	return p
}

// budgets returns on how many nodes an update may run two pods, and on how many none.
func (o observed) budgets() (rolling bool, surge, down int32) {
	strategy := o.Spec.UpdateStrategy
	if strategy.Type != appsv1.RollingUpdateDaemonSetStrategyType || strategy.RollingUpdate == nil {
		return false, 0, 0
	}
	var wanted int32
	for _, at := range o.posts {
		if at.wanted {
			wanted++
		}
	}
	return true, pods.Share(strategy.RollingUpdate.MaxSurge, wanted, true), max(pods.Share(strategy.RollingUpdate.MaxUnavailable, wanted, true), 1)
}

func (o observed) has(pod *corev1.Pod) bool { return pod != nil && o.available.Has(pod) }

func (o observed) status(collisions *int32) appsv1.DaemonSetStatus {
	s := appsv1.DaemonSetStatus{ObservedGeneration: o.Generation, CollisionCount: collisions, Conditions: o.Status.Conditions}
	count := func(n *int32, holds bool) {
		if holds {
			*n++
		}
	}
	for _, at := range o.posts {
		pod := cmp.Or(at.old, at.fresh) // A node is not updated until its old pod has gone.
		count(&s.DesiredNumberScheduled, at.wanted)
		count(&s.NumberMisscheduled, !at.wanted && pod != nil)
		if at.wanted && pod != nil {
			s.CurrentNumberScheduled++
			count(&s.NumberReady, pods.Ready(pod))
			count(&s.NumberAvailable, o.has(pod))
			count(&s.UpdatedNumberScheduled, at.old == nil)
		}
	}
	s.NumberUnavailable = s.DesiredNumberScheduled - s.NumberAvailable
	return s
}
