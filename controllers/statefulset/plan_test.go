package statefulset

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/controllers/internal/podtest"
)

func TestOrderAndAvailabilityHoldWhateverHappens(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		policy, limit := rapid.SampledFrom([]string{"OrderedReady", "Parallel"}).Draw(t, "policy"), rapid.IntRange(1, 3).Draw(t, "maxUnavailable")
		set := podtest.Parse[appsv1.StatefulSet](`{metadata: {name: db}, spec: {replicas: 4, podManagementPolicy: %s, ordinals: {start: %d},
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: %d, partition: %d}}}}`,
			policy, rapid.IntRange(0, 2).Draw(t, "start"), limit, rapid.IntRange(0, 2).Draw(t, "partition"))
		var w podtest.World
		latest := "first"
		look := func() observed { return observe(set, w.Pods, "first", latest, podtest.Epoch) }
		reconcile := func(t *rapid.T) {
			seen := look()
			p := decide(seen)
			for _, ordinal := range p.Create {
				for lower := seen.first; lower < ordinal && policy == "OrderedReady"; lower++ {
					if !seen.serves(lower) {
						t.Fatalf("pod %d was created before %d served", ordinal, lower)
					}
				}
				w.Create(t, newPod(set, &set.Spec.Template, latest, ordinal))
			}
			for _, pod := range p.Delete {
				ordinal := ordinalIn(pod.Name, "db")
				wasServing := seen.wants(ordinal) && seen.serves(ordinal)
				w.Delete(pod)
				serving := pods.Count(w.Pods, func(pod *corev1.Pod) bool { return seen.available.Has(pod) && seen.wants(ordinalIn(pod.Name, "db")) })
				if wasServing && (ordinal < seen.firstUpdated() || int(*set.Spec.Replicas-serving) > limit) {
					t.Fatalf("%s was deleted, leaving %d serving", pod.Name, serving)
				}
			}
		}
		settle := func() {
			for range 100 {
				reconcile(t)
				w.AdvanceAll()
			}
		}
		settle()
		t.Repeat(map[string]func(*rapid.T){
			"reconcile": reconcile,
			"advance":   func(t *rapid.T) { w.Advance(w.Pick(t)) },
			"fail":      func(t *rapid.T) { w.Pick(t).Status.Phase = corev1.PodFailed },
			"falter":    func(t *rapid.T) { w.Pick(t).Status.Conditions = nil },
			"scale":     func(t *rapid.T) { set.Spec.Replicas = new(rapid.Int32Range(0, 6).Draw(t, "replicas")) },
			"edit":      func(t *rapid.T) { latest = rapid.SampledFrom([]string{"first", "second"}).Draw(t, "revision") },
		})
		settle()
		seen := look()
		if s := seen.status(nil); s.Replicas != *set.Spec.Replicas || s.AvailableReplicas != s.Replicas {
			t.Fatalf("it settled at %+v", s)
		}
		for ordinal := seen.firstUpdated(); ordinal < seen.end; ordinal++ {
			if revisionOf(seen.pods[ordinal]) != latest {
				t.Fatalf("pod %d was not updated", ordinal)
			}
		}
	})
}

func TestOnlyCanonicalNamesHaveAnOrdinal(t *testing.T) {
	for name, want := range map[string]int{"db-0": 0, "db-12": 12, "db-01": -1, "db--1": -1, "db-+1": -1, "db-a-1": -1, "db": -1, "7": -1} {
		if got := ordinalIn(name, "db"); got != want {
			t.Errorf("%s: got %d, want %d", name, got, want)
		}
	}
}

func TestOrderedScaleDownHaltsWhileSeveralPodsAreDown(t *testing.T) {
	set := podtest.Parse[appsv1.StatefulSet]("{metadata: {name: db}, spec: {replicas: 0}}")
	owned := []*corev1.Pod{newPod(set, &set.Spec.Template, "", 0), newPod(set, &set.Spec.Template, "", 1)}
	if p := decide(observe(set, owned, "", "", podtest.Epoch)); len(p.Delete) > 0 {
		t.Errorf("with both down: deleted %v", podtest.Names(p.Delete))
	}
	podtest.SetReady(owned[0], true, podtest.Epoch)
	if p := decide(observe(set, owned, "", "", podtest.Epoch)); len(p.Delete) != 1 || p.Delete[0] != owned[1] {
		t.Errorf("with the last down: deleted %v, want only that", podtest.Names(p.Delete))
	}
}
