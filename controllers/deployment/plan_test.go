package deployment

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/podtest"
)

// A simSet is a ReplicaSet with its real pods. Its status is what the cache last heard, and may be stale.
type simSet struct {
	rs                       *appsv1.ReplicaSet
	ready, unready, stopping int32
	inFlight                 []appsv1.ReplicaSetStatus
}

type simulation struct {
	d    *appsv1.Deployment
	sets []*simSet
}

func (s *simSet) act() {
	excess := s.ready + s.unready - size(s.rs)
	fromUnready := min(excess, s.unready)
	s.unready, s.ready, s.stopping = s.unready-fromUnready, s.ready-(excess-fromUnready), s.stopping+max(excess, 0)
	s.inFlight = append(s.inFlight, appsv1.ReplicaSetStatus{
		ObservedGeneration: s.rs.Generation, Replicas: s.ready + s.unready, AvailableReplicas: s.ready, TerminatingReplicas: new(s.stopping),
	})
}

func (s *simSet) advance() {
	if s.stopping = max(s.stopping-1, 0); s.unready > 0 && s.rs.Spec.Template.Spec.Hostname != "broken" {
		s.ready, s.unready = s.ready+1, s.unready-1
	}
}

func (s *simSet) deliver() {
	if len(s.inFlight) > 0 {
		s.rs.Status, s.inFlight = s.inFlight[0], s.inFlight[1:]
	}
}

func (s *simulation) cached() (sets []*appsv1.ReplicaSet) {
	for _, set := range s.sets {
		sets = append(sets, set.rs)
	}
	return sets
}

// reconcile is killed after a number of updates.
func (s *simulation) reconcile(writes int) plan {
	p := decide(s.d, s.cached())
	if p.Create != nil {
		p.Create.Generation = 1
		s.sets = append(s.sets, &simSet{rs: p.Create})
	}
	for _, u := range p.Update[:min(writes, len(p.Update))] {
		if size(u.To) != size(u.From) {
			u.To.Generation++
		}
		*u.From = *u.To
	}
	return p
}

func (s *simulation) converge(t *rapid.T) {
	for range 500 {
		for _, set := range s.sets {
			set.advance()
			set.act()
			set.rs.Status, set.inFlight = set.inFlight[len(set.inFlight)-1], nil
		}
		if p := s.reconcile(100); p.Create == nil && len(p.Update) == 0 && observe(s.d, s.cached()).complete() {
			return
		}
	}
	t.Fatal("the rollout does not finish")
}

func (s *simulation) steps() map[string]func(*rapid.T) {
	onSet := func(step func(*simSet)) func(*rapid.T) {
		return func(t *rapid.T) { step(s.sets[rapid.IntRange(0, len(s.sets)-1).Draw(t, "set")]) }
	}
	return map[string]func(*rapid.T){
		"act": onSet((*simSet).act), "advance": onSet((*simSet).advance), "deliver": onSet((*simSet).deliver),
		"catch up": func(*rapid.T) {
			for _, set := range s.sets {
				for set.act(); len(set.inFlight) > 0; {
					set.deliver()
				}
			}
		},
		"reconcile": func(t *rapid.T) { s.reconcile(rapid.IntRange(0, 3).Draw(t, "writes")) },
		"edit": func(t *rapid.T) {
			if rapid.IntRange(0, 3).Draw(t, "rarely") == 0 {
				s.d.Spec.Template.Spec.Hostname = rapid.SampledFrom([]string{"a", "b", "c", "broken"}).Draw(t, "template")
			}
		},
	}
}

func simulate(t *rapid.T, strategy string, invariant func(*simulation) error) {
	s := &simulation{d: podtest.Parse[appsv1.Deployment]("spec: {replicas: %d, selector: {}, strategy: %s}", rapid.IntRange(0, 8).Draw(t, "replicas"), strategy)}
	s.converge(t)
	s.d.Spec.Template.Spec.Hostname = "a"
	steps := s.steps()
	if invariant == nil {
		steps["scale"] = func(t *rapid.T) { s.d.Spec.Replicas = new(rapid.Int32Range(0, 12).Draw(t, "replicas")) }
		steps["pause"] = func(*rapid.T) { s.d.Spec.Paused = !s.d.Spec.Paused }
	}
	names := slices.Sorted(maps.Keys(steps))
	for range 200 {
		steps[rapid.SampledFrom(names).Draw(t, "step")](t)
		if invariant != nil {
			if err := invariant(s); err != nil {
				t.Fatal(err)
			}
		}
	}
	s.d.Spec.Template.Spec.Hostname, s.d.Spec.Paused = "b", false
	s.converge(t)
}

func rolling(t *rapid.T) string {
	amounts := rapid.SampledFrom([]string{"0", "1", "3", "10%", "25%", "100%"})
	return fmt.Sprintf("{rollingUpdate: {maxSurge: %s, maxUnavailable: %s}}", amounts.Draw(t, "surge"), amounts.Draw(t, "unavailable"))
}

func TestRollingUpdateKeepsItsBoundsInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		simulate(t, rolling(t), func(s *simulation) error {
			var all, ready int32
			for _, set := range s.sets {
				all, ready = all+set.ready+set.unready, ready+set.ready
			}
			if r, want := (rollout{Deployment: s.d}), *s.d.Spec.Replicas; all > want+r.maxSurge() || ready < want-r.maxUnavailable() {
				return fmt.Errorf("%d pods exist and %d are ready", all, ready)
			}
			return nil
		})
	})
}

func TestRecreateRunsOneVersionInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		simulate(t, "{type: Recreate}", func(s *simulation) error {
			running := slices.DeleteFunc(slices.Clone(s.sets), func(set *simSet) bool { return set.ready+set.unready+set.stopping == 0 })
			if len(running) > 1 {
				return fmt.Errorf("%d versions run", len(running))
			}
			return nil
		})
	})
}

func TestRolloutFinishesDespiteScalingAndPauses(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { simulate(t, rolling(t), nil) })
}
