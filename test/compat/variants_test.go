package compat

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// A variant is an object with one field changed.
type variant struct {
	name string
	obj  *object
}

// variantsOf changes each field of an object in turn: it is left out, and given other values of its type.
func variantsOf(seed *object) []variant {
	variants := []variant{{"unchanged", seed}}
	work := seed.DeepCopy()
	var walk func(path string, value any, set func(any), remove func())
	walk = func(path string, value any, set func(any), remove func()) {
		emit := func(change string) { variants = append(variants, variant{path + " " + change, work.DeepCopy()}) }
		if remove != nil {
			remove()
			emit("absent")
		}
		for _, other := range alternatives(value) {
			set(other.value)
			emit(other.name)
		}
		set(value)
		switch value := value.(type) {
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(value)) {
				walk(path+"."+key, value[key], func(v any) { value[key] = v }, func() { delete(value, key) })
			}
		case []any:
			for i := range value {
				walk(fmt.Sprintf("%s[%d]", path, i), value[i], func(v any) { value[i] = v }, nil)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(work.Object)) {
		if key != "apiVersion" && key != "kind" {
			walk(key, work.Object[key], func(v any) { work.Object[key] = v }, func() { delete(work.Object, key) })
		}
	}
	// Without its namespace, an object would be a test of something else.
	return slices.DeleteFunc(variants, func(v variant) bool { return v.obj.GetNamespace() != seed.GetNamespace() })
}

type alternative struct {
	name  string
	value any
}

func alternatives(value any) []alternative {
	switch value := value.(type) {
	case string:
		return []alternative{{"empty", ""}, {"other", "other"}, {"odd", "../Odd one!"}, {"long", strings.Repeat("x", 254)}}
	case int64:
		return []alternative{{"negative", int64(-1)}, {"zero", int64(0)}, {"next", value + 1}, {"large", int64(1_500_000_000)}}
	case bool:
		return []alternative{{"flipped", !value}}
	case []any:
		if len(value) > 0 {
			return []alternative{{"doubled", append(slices.Clone(value), runtime.DeepCopyJSONValue(value[0]))}}
		}
	}
	return nil
}

func label(obj *object) string { return obj.GetKind() + "/" + obj.GetName() }

// A trial is one request, and what each cluster made of it.
type trial struct {
	name     string
	outcomes []outcome
}

// trySeeds has the clusters judge every variant of every seed as a creation, and then as an update.
func trySeeds(t *testing.T, judge func(trial), clusters ...*cluster) {
	t.Helper()
	seeds, err := readObjects("testdata/seeds.yaml")
	if err != nil {
		t.Fatal(err)
	}
	try := func(name string, request func(*cluster) outcome) {
		tried := trial{name: name}
		for _, c := range clusters {
			tried.outcomes = append(tried.outcomes, request(c))
		}
		judge(tried)
	}
	for _, c := range clusters {
		c.ensureNamespace(t, seedNamespace)
	}
	for _, seed := range seeds {
		variants := variantsOf(seed)
		for _, v := range variants {
			try("create "+label(seed)+" "+v.name, func(c *cluster) outcome { return c.tryCreate(t.Context(), v.obj) })
		}
		for _, c := range clusters {
			resource, err := c.resource(seed)
			if err == nil {
				_, err = resource.Create(t.Context(), seed, metav1.CreateOptions{})
			}
			if err != nil {
				t.Fatalf("creating the seed %s: %v", label(seed), err)
			}
		}
		for _, v := range variants {
			if v.obj.GetName() == seed.GetName() {
				try("update "+label(seed)+" "+v.name, func(c *cluster) outcome { return c.tryUpdate(t.Context(), seed, v.obj) })
			}
		}
	}
}
