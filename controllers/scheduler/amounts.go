package scheduler

import (
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"
)

// usual are the resources that are looked at for each pod on each node, which is too often for a map.
var usual = [...]corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourcePods}

// amounts counts CPU in thousandths, and all else in whole units.
type amounts struct {
	usual  [len(usual)]int64
	others map[corev1.ResourceName]int64
}

// largestAmount is beyond any machine, and lets the requests of a full node add up without overflow.
const largestAmount = math.MaxInt64 >> 10

func amountsOf(list corev1.ResourceList) (out amounts) {
	for name, quantity := range list {
		var scale resource.Scale
		if name == corev1.ResourceCPU {
			scale = resource.Milli
		}
		if quantity.Cmp(*resource.NewScaledQuantity(largestAmount, scale)) < 0 {
			out.add(name, quantity.ScaledValue(scale))
		} else {
			out.add(name, largestAmount)
		}
	}
	return out
}

// requests counts a pod that is being resized at the larger of its two sizes.
func requests(p *corev1.Pod) amounts {
	list := resourcehelper.PodRequests(p, resourcehelper.PodResourcesOptions{UseStatusResources: true})
	list[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return amountsOf(list)
}

func (a *amounts) of(name corev1.ResourceName) int64 {
	if i := slices.Index(usual[:], name); i >= 0 {
		return a.usual[i]
	}
	return a.others[name]
}

func (a *amounts) add(name corev1.ResourceName, amount int64) {
	if i := slices.Index(usual[:], name); i >= 0 {
		a.usual[i] += amount
		return
	}
	if a.others == nil {
		a.others = map[corev1.ResourceName]int64{}
	}
	a.others[name] += amount
}

func (a *amounts) all(yield func(corev1.ResourceName, int64) bool) {
	for i, name := range usual {
		if !yield(name, a.usual[i]) {
			return
		}
	}
	maps.All(a.others)(yield)
}

func (a *amounts) equal(b amounts) bool { return a.usual == b.usual && maps.Equal(a.others, b.others) }
