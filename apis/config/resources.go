package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Resources are amounts by name: a map in the file, and cpu=500m,memory=1Gi as a flag.
type Resources corev1.ResourceList

// Set adds the amounts of a flag's value.
func (r *Resources) Set(text string) error {
	if *r == nil {
		*r = Resources{}
	}
	for pair := range strings.SplitSeq(text, ",") {
		name, figure, _ := strings.Cut(pair, "=")
		amount, err := resource.ParseQuantity(figure)
		if err != nil {
			return fmt.Errorf("%q is not of the form cpu=500m or memory=1Gi", pair)
		}
		(*r)[corev1.ResourceName(name)] = amount
	}
	return nil
}

func (r *Resources) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(*r)) {
		pairs = append(pairs, string(name)+"="+new((*r)[name]).String())
	}
	return strings.Join(pairs, ",")
}

// Type names the value in a flag's help.
func (*Resources) Type() string { return "resources" }
