package control

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"pgregory.net/rapid"
)

func TestSelectingFindsWhatTryingEverySelectorWould(t *testing.T) {
	type budget = policyv1.PodDisruptionBudget
	word := rapid.SampledFrom([]string{"a", "b", "c"})
	someLabels := rapid.MapOfN(word, word, 0, 3)
	expression := rapid.Custom(func(t *rapid.T) metav1.LabelSelectorRequirement {
		operator := rapid.SampledFrom([]metav1.LabelSelectorOperator{metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn})
		return metav1.LabelSelectorRequirement{Key: word.Draw(t, "key"), Operator: operator.Draw(t, "operator"), Values: []string{word.Draw(t, "value")}}
	})
	selector := rapid.Custom(func(t *rapid.T) metav1.LabelSelector {
		return metav1.LabelSelector{MatchLabels: someLabels.Draw(t, "labels"), MatchExpressions: rapid.SliceOfN(expression, 0, 2).Draw(t, "expressions")}
	})
	rapid.Check(t, func(t *rapid.T) {
		informer := toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, &budget{}, 0, toolscache.Indexers{})
		selecting := Store[*budget]{&watched{m: &Manager{}, informer: informer}}.Selecting(func(b *budget) *metav1.LabelSelector { return b.Spec.Selector })
		pod := &corev1.Pod{Namespace: "a", Labels: someLabels.Draw(t, "pod")}
		var want []*budget
		for i, s := range rapid.SliceOfN(rapid.Ptr(selector, true), 0, 30).Draw(t, "selectors") {
			b := &budget{Namespace: word.Draw(t, "namespace"), Name: fmt.Sprintf("%02d", i), Spec: policyv1.PodDisruptionBudgetSpec{Selector: s}}
			if err := informer.GetIndexer().Add(b); err != nil {
				t.Fatal(err)
			}
			if b.Namespace == pod.Namespace && Matching[*corev1.Pod](s)(pod) {
				want = append(want, b)
			}
		}
		if got := slices.SortedFunc(slices.Values(selecting(pod)), ByName); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
