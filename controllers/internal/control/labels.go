package control

import (
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// fewEnough is a number of candidates at which looking for a rarer label costs more than it saves.
const fewEnough = 100

// labelKey is how an index names one label in one namespace.
func labelKey(namespace, key, value string) string { return namespace + "/" + key + "=" + value }

// BySelector returns a look-up of the objects that a selector selects in a namespace. If the selector demands
// some label, the cost is that of the objects which have it, and not of the namespace.
func (s Store[T]) BySelector() func(namespace string, selector labels.Selector) []T {
	labelled := s.Index("label", func(obj T) (keys []string) {
		for key, value := range obj.GetLabels() {
			keys = append(keys, labelKey(obj.GetNamespace(), key, value))
		}
		return keys
	})
	return func(namespace string, selector labels.Selector) []T {
		var candidates []T
		var narrowed bool
		requirements, _ := selector.Requirements()
		for _, r := range requirements {
			if value, exact := selector.RequiresExactMatch(r.Key()); exact && (!narrowed || len(candidates) > fewEnough) {
				if found := labelled(labelKey(namespace, r.Key(), value)); !narrowed || len(found) < len(candidates) {
					candidates, narrowed = found, true
				}
			}
		}
		if !narrowed {
			candidates = s.In(namespace)
		}
		return slices.DeleteFunc(candidates, func(obj T) bool { return !selector.Matches(labels.Set(obj.GetLabels())) })
	}
}

// Selecting is the reverse of BySelector: it returns a look-up of the objects whose selector selects a given one in their
// namespace. Each is filed under one label that it demands, and is tried only on what has that label. A kind has one such selector.
func (s Store[T]) Selecting(selectorOf func(T) *metav1.LabelSelector) func(metav1.Object) []T {
	demanding := s.Index("selector", func(obj T) []string {
		switch selector := selectorOf(obj); {
		case selector == nil:
			return nil
		case len(selector.MatchLabels) == 0:
			return []string{obj.GetNamespace()}
		default:
			key := slices.Max(slices.Collect(maps.Keys(selector.MatchLabels)))
			return []string{labelKey(obj.GetNamespace(), key, selector.MatchLabels[key])}
		}
	})
	return func(selected metav1.Object) []T {
		candidates := demanding(selected.GetNamespace())
		for key, value := range selected.GetLabels() {
			candidates = append(candidates, demanding(labelKey(selected.GetNamespace(), key, value))...)
		}
		return slices.DeleteFunc(candidates, func(obj T) bool { return !Selector(selectorOf(obj)).Matches(labels.Set(selected.GetLabels())) })
	}
}
