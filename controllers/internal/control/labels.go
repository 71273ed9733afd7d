package control

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// fewEnough is a number of candidates at which looking for a rarer label costs more than it saves.
const fewEnough = 100

// LabelKey is how an index names one label in one namespace.
func LabelKey(namespace, key, value string) string { return namespace + "/" + key + "=" + value }

// BySelector returns a look-up of the objects that a selector selects in a namespace. If the selector demands
// some label, the cost is that of the objects which have it, and not of the namespace.
func (s Store[T]) BySelector() func(namespace string, selector labels.Selector) []T {
	labelled := s.Index("label", func(obj T) (keys []string) {
		for key, value := range obj.GetLabels() {
			keys = append(keys, LabelKey(obj.GetNamespace(), key, value))
		}
		return keys
	})
	return func(namespace string, selector labels.Selector) []T {
		var candidates []T
		var narrowed bool
		requirements, _ := selector.Requirements()
		for _, r := range requirements {
			if value, exact := selector.RequiresExactMatch(r.Key()); exact && (!narrowed || len(candidates) > fewEnough) {
				if found := labelled(LabelKey(namespace, r.Key(), value)); !narrowed || len(found) < len(candidates) {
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
