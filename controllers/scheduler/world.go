package scheduler

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"
	resourcehelper "k8s.io/component-helpers/resource"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/internal/pods"
	"wherry.dev/wherry/internal/podinfo"
)

// A world is the model of the cluster that one pass works on.
type world struct {
	nodes      []*node
	namespaces map[string]labels.Set
	storage    *storage
	budgets    []*policyv1.PodDisruptionBudget
	preempted  map[*pod]bool
}

func newWorld(seen observed) *world {
	w := &world{namespaces: map[string]labels.Set{}, budgets: seen.Budgets, preempted: map[*pod]bool{}}
	byName := map[string]*node{}
	for _, n := range slices.SortedFunc(slices.Values(seen.Nodes), control.ByName) {
		byName[n.Name] = &node{Node: n, allocatable: amountsOf(n.Status.Allocatable), requested: amounts{}}
		w.nodes = append(w.nodes, byName[n.Name])
	}
	for _, p := range seen.Pods {
		if n := byName[p.Spec.NodeName]; n != nil {
			n.add(p)
		}
	}
	for _, ns := range seen.Namespaces {
		w.namespaces[ns.Name] = ns.Labels
	}
	w.storage = newStorage(seen, byName)
	return w
}

func (w *world) leaving(p *pod) bool { return p.DeletionTimestamp != nil || w.preempted[p] }

type node struct {
	*corev1.Node
	pods                   []*pod
	allocatable, requested amounts
}

func (n *node) add(p *pod) {
	n.pods = append(n.pods, p)
	for name, amount := range p.requests {
		n.requested[name] += amount
	}
}

func (n *node) remove(p *pod) {
	n.pods = slices.DeleteFunc(n.pods, func(other *pod) bool { return other == p })
	for name, amount := range p.requests {
		n.requested[name] -= amount
	}
}

// A pod holds what is dear to work out again for each node and each pass.
type pod struct {
	*corev1.Pod
	priority  int32
	requests  amounts
	hostPorts []corev1.ContainerPort
	claims    []string
	// attract and repel are required. The terms of prefer carry weights, which are negative for repulsion.
	attract, repel, prefer []term
}

func parse(p *corev1.Pod) *pod {
	parsed := &pod{Pod: p, priority: corev1helpers.PodPriority(p), requests: requests(p), claims: pods.Claims(p)}
	for _, c := range podinfo.Lasting(p) {
		for _, port := range c.Ports {
			if port.HostPort != 0 {
				parsed.hostPorts = append(parsed.hostPorts, port)
			}
		}
	}
	parsed.parseAffinity()
	return parsed
}

// amounts counts CPU in thousandths, and all else in whole units.
type amounts map[corev1.ResourceName]int64

// largestAmount is beyond any machine, and lets the requests of a full node add up without overflow.
const largestAmount = math.MaxInt64 >> 10

func amountsOf(list corev1.ResourceList) amounts {
	out := make(amounts, len(list)+1)
	for name, quantity := range list {
		var scale resource.Scale
		if name == corev1.ResourceCPU {
			scale = resource.Milli
		}
		if out[name] = largestAmount; quantity.Cmp(*resource.NewScaledQuantity(largestAmount, scale)) < 0 {
			out[name] = quantity.ScaledValue(scale)
		}
	}
	return out
}

// requests counts a pod that is being resized at the larger of its two sizes.
func requests(p *corev1.Pod) amounts {
	out := amountsOf(resourcehelper.PodRequests(p, resourcehelper.PodResourcesOptions{UseStatusResources: true}))
	out[corev1.ResourcePods] = 1
	return out
}
