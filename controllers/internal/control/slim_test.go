package control

import (
	"reflect"
	"runtime/debug"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"
	"sigs.k8s.io/randfill"
)

func TestSharingChangesNeitherObject(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// With so few values, many parts are equal, and many others differ in one place.
		filler := randfill.NewWithSeed(rapid.Int64().Draw(t, "seed")).NilChance(0.4).NumElements(0, 2).Funcs(
			func(s *string, c randfill.Continue) { *s = []string{"", "a", "a", "a"}[c.Intn(4)] },
			func(n *int32, c randfill.Continue) { *n = c.Int31n(2) },
			func(n *int64, c randfill.Continue) { *n = c.Int63n(2) },
			func(at *metav1.Time, c randfill.Continue) { *at = metav1.NewTime(time.Unix(c.Int63n(2), 0)) },
			func(q *resource.Quantity, c randfill.Continue) {
				*q = resource.MustParse([]string{"1", "1000m", "1Ki", "1024", "100000000000000000000.5"}[c.Intn(5)])
			},
		)
		var model, fresh corev1.Pod
		filler.Fill(&model)
		filler.Fill(&fresh)
		want := []*corev1.Pod{fresh.DeepCopy(), model.DeepCopy()}
		share(reflect.ValueOf(&fresh).Elem(), reflect.ValueOf(&model).Elem())
		// cmp.Equal would take 1Ki for 1024.
		if got := []*corev1.Pod{&fresh, &model}; !reflect.DeepEqual(got, want) {
			t.Fatalf("a pod has changed: %s", cmp.Diff(want, got))
		}
	})
}

func TestReplicasShareTheirTemplateInTheCache(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // A collection would take the model.
	s := newSlimmer()
	replica := func(name string) *corev1.Pod {
		return &corev1.Pod{
			Name: name, ManagedFields: []metav1.ManagedFieldsEntry{{Manager: "kubectl"}},
			Spec: corev1.PodSpec{NodeName: name, Containers: []corev1.Container{{Image: "app"}}},
		}
	}
	pass := func(p *corev1.Pod) *corev1.Pod {
		slim, err := s.slim(p)
		if err != nil {
			t.Fatal(err)
		}
		return slim.(*corev1.Pod)
	}
	first, second := pass(replica("first")), pass(replica("second"))
	if &first.Spec.Containers[0] != &second.Spec.Containers[0] {
		t.Error("each replica has its own containers")
	}
	if second.Name != "second" || second.Spec.NodeName != "second" || second.ManagedFields != nil {
		t.Errorf("the second replica became %v", second)
	}

	// Others may be reading an object that comes again.
	again := first.DeepCopy()
	if own := &again.Spec.Containers[0]; &pass(again).Spec.Containers[0] != own {
		t.Error("an object was written to on its second pass")
	}
}
