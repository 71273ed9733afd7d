package deployment

import (
	"cmp"
	"math"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
)

// A plan is the next move toward the spec. The zero plan means there is nothing to do.
type plan struct {
	Create *appsv1.ReplicaSet
	// Update is in an order that is safe to stop anywhere.
	Update []update
	Delete []*appsv1.ReplicaSet
}

type update struct{ From, To *appsv1.ReplicaSet }

// A rollout is a Deployment with its ReplicaSets.
type rollout struct {
	*appsv1.Deployment
	// current has the Deployment's template, and may be nil. The old ones are in order of revision.
	current *appsv1.ReplicaSet
	old     []*appsv1.ReplicaSet
}

// sizes holds the ReplicaSets that are to be given a size.
type sizes map[*appsv1.ReplicaSet]int32

func observe(d *appsv1.Deployment, owned []*appsv1.ReplicaSet) rollout {
	r := rollout{Deployment: d, old: slices.Clone(owned)}
	slices.SortFunc(r.old, func(a, b *appsv1.ReplicaSet) int {
		return cmp.Or(cmp.Compare(number(a, revisionAnnotation), number(b, revisionAnnotation)), control.OldestFirst(a, b))
	})
	for i, rs := range slices.Backward(r.old) {
		if sameTemplate(&rs.Spec.Template, &d.Spec.Template) {
			r.current, r.old = rs, slices.Delete(r.old, i, i+1)
			break
		}
	}
	return r
}

func decide(d *appsv1.Deployment, owned []*appsv1.ReplicaSet) plan {
	if d.DeletionTimestamp != nil {
		return plan{}
	}
	r := observe(d, owned)
	var p plan
	var next sizes
	switch {
	case d.Spec.Paused || r.wasScaled():
		next = r.scale()
	case d.Spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType:
		next = r.recreate()
	default:
		next = r.roll()
	}
	if n, wanted := next[nil]; wanted {
		p.Create = r.newReplicaSet(n)
	}
	for _, rs := range r.all() {
		if to := r.updated(rs, next); !equality.Semantic.DeepEqual(rs, to) {
			p.Update = append(p.Update, update{rs, to})
		}
	}
	slices.SortStableFunc(p.Update, func(a, b update) int { return cmp.Compare(size(a.To)-size(a.From), size(b.To)-size(b.From)) })
	if p.Create == nil && len(p.Update) == 0 && (d.Spec.Paused || r.complete()) {
		p.Delete = r.expired()
	}
	return p
}

// roll makes one step of a rolling update. The key nil stands for a current set that is yet to be made.
func (r rollout) roll() sizes {
	want := *r.Spec.Replicas
	// Until each set has acted on its last size, its status says too little to keep the bounds by.
	if slices.ContainsFunc(r.all(), unsettled) {
		return nil
	}
	occupied := sum(r.all(), func(rs *appsv1.ReplicaSet) int32 { return max(size(rs), rs.Status.Replicas) })
	grown := min(want, size(r.current)+max(want+r.maxSurge()-occupied, 0))
	if r.current == nil || grown != size(r.current) {
		return sizes{r.current: grown}
	}

	next, floor := sizes{}, want-r.maxUnavailable()
	// Old pods that do not serve go first, but not faster than new ones prove themselves: they may recover.
	removable := sum(r.old, size) + available(r.current) - floor
	for _, rs := range r.old {
		if cut := min(size(rs)-available(rs), removable); cut > 0 {
			next[rs], removable = size(rs)-cut, removable-cut
		}
	}
	spare := min(sum(r.all(), available)-floor, removable)
	for _, rs := range r.old {
		if cut := min(available(rs), spare); cut > 0 {
			next[rs], spare = available(rs)-cut, spare-cut
		}
	}
	return next
}

func (r rollout) recreate() sizes {
	next := sizes{}
	for _, rs := range r.old {
		if size(rs) > 0 || unsettled(rs) || rs.Status.Replicas > 0 || terminating(rs) > 0 {
			next[rs] = 0
		}
	}
	if len(next) == 0 {
		next[r.current] = *r.Spec.Replicas
	}
	return next
}

func (r rollout) wasScaled() bool {
	return slices.ContainsFunc(r.active(), func(rs *appsv1.ReplicaSet) bool {
		_, known := rs.Annotations[desiredAnnotation]
		return known && number(rs, desiredAnnotation) != int64(*r.Spec.Replicas)
	})
}

// scale follows spec.replicas without advancing the rollout.
func (r rollout) scale() sizes {
	want, active, all := *r.Spec.Replicas, r.active(), r.all()
	next := sizes{}
	switch {
	case len(all) == 0:
	case len(active) == 0:
		next[all[len(all)-1]] = want
	case len(active) == 1:
		next[active[0]] = want
	case want == 0 || (size(r.current) == want && available(r.current) == want):
		for _, rs := range active {
			next[rs] = 0
		}
		if want > 0 {
			next[r.current] = want
		}
	case r.wasScaled():
		return apportion(active, want+r.maxSurge())
	}
	return next
}

// apportion shares a total between sets in their present proportions. Each is measured against the total
// for which it was last sized, so the answer is the same after only some of them were written.
func apportion(sets []*appsv1.ReplicaSet, total int32) sizes {
	weights, whole := make([]float64, len(sets)), 0.0
	for i, rs := range sets {
		weights[i] = float64(size(rs)) / float64(cmp.Or(number(rs, maxAnnotation), int64(sum(sets, size))))
		whole += weights[i]
	}
	next := sizes{}
	for i, rs := range slices.Backward(sets) {
		next[rs] = min(total, int32(math.Round(float64(total)*weights[i]/whole)))
		total, whole = total-next[rs], whole-weights[i]
	}
	return next
}

// expired returns the empty old sets beyond the history limit.
func (r rollout) expired() []*appsv1.ReplicaSet {
	kept := slices.DeleteFunc(slices.Clone(r.old), func(rs *appsv1.ReplicaSet) bool { return rs.DeletionTimestamp != nil })
	excess := max(len(kept)-int(ptr.Deref(r.Spec.RevisionHistoryLimit, math.MaxInt32)), 0)
	return slices.DeleteFunc(kept[:excess], func(rs *appsv1.ReplicaSet) bool {
		return size(rs) > 0 || rs.Status.Replicas > 0 || unsettled(rs)
	})
}

func (r rollout) complete() bool {
	want := *r.Spec.Replicas
	return r.current != nil && r.current.Status.Replicas == want && r.current.Status.AvailableReplicas == want && sum(r.old, existing) == 0
}

func (r rollout) maxSurge() int32 {
	if bounds := r.Spec.Strategy.RollingUpdate; bounds != nil {
		return pods.Share(bounds.MaxSurge, *r.Spec.Replicas, true)
	}
	return 0
}

func (r rollout) maxUnavailable() int32 {
	bounds := r.Spec.Strategy.RollingUpdate
	if bounds == nil {
		return 0
	}
	n := pods.Share(bounds.MaxUnavailable, *r.Spec.Replicas, false)
	if n == 0 && r.maxSurge() == 0 { // Percentages can round to a rollout that could never move.
		n = 1
	}
	return min(n, *r.Spec.Replicas)
}

func (r rollout) all() []*appsv1.ReplicaSet {
	if r.current == nil {
		return r.old
	}
	return append(slices.Clip(r.old), r.current)
}

func (r rollout) active() []*appsv1.ReplicaSet {
	return slices.DeleteFunc(slices.Clone(r.all()), func(rs *appsv1.ReplicaSet) bool { return size(rs) == 0 })
}

func size(rs *appsv1.ReplicaSet) int32 {
	if rs == nil {
		return 0
	}
	return *rs.Spec.Replicas
}

// available leaves out the pods that a set is about to delete.
func available(rs *appsv1.ReplicaSet) int32 { return min(rs.Status.AvailableReplicas, size(rs)) }

func existing(rs *appsv1.ReplicaSet) int32 { return rs.Status.Replicas }

func terminating(rs *appsv1.ReplicaSet) int32 { return ptr.Deref(rs.Status.TerminatingReplicas, 0) }

func unsettled(rs *appsv1.ReplicaSet) bool { return rs.Status.ObservedGeneration < rs.Generation }

func sum(sets []*appsv1.ReplicaSet, of func(*appsv1.ReplicaSet) int32) (total int32) {
	for _, rs := range sets {
		total += of(rs)
	}
	return total
}
