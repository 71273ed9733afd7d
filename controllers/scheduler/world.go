package scheduler

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"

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
	w := &world{nodes: seen.Nodes, namespaces: map[string]labels.Set{}, budgets: seen.Budgets, preempted: map[*pod]bool{}}
	slices.SortFunc(w.nodes, func(a, b *node) int { return cmp.Compare(a.Name, b.Name) })
	for _, ns := range seen.Namespaces {
		w.namespaces[ns.Name] = ns.Labels
	}
	w.storage = newStorage(seen, w.named)
	return w
}

func (w *world) leaving(p *pod) bool { return p.DeletionTimestamp != nil || w.preempted[p] }

// named returns a node, or nil.
func (w *world) named(name string) *node {
	if i, found := slices.BinarySearchFunc(w.nodes, name, func(n *node, name string) int { return cmp.Compare(n.Name, name) }); found {
		return w.nodes[i]
	}
	return nil
}

// A node keeps sums over its pods, so that most pods are placed without a look at any other.
type node struct {
	*corev1.Node
	zone                   string
	pods                   []*pod
	allocatable, requested amounts
	// owned counts the pods that are not terminating, by their controller.
	owned        map[types.UID]int
	withAffinity int
	// index is nil until it is needed.
	index map[clue][]*pod
}

func newNode(object *corev1.Node, bound []*corev1.Pod, parse func(*corev1.Pod) *pod) *node {
	n := &node{Node: object, allocatable: amountsOf(object.Status.Allocatable), zone: object.Labels[corev1.LabelTopologyZone], owned: map[types.UID]int{}}
	for _, p := range bound {
		if !podinfo.Ended(p) {
			n.add(parse(p))
		}
	}
	return n
}

func (n *node) add(p *pod) {
	n.pods = append(n.pods, p)
	n.count(p, +1)
	if n.index != nil {
		n.file(p)
	}
}

func (n *node) remove(p *pod) {
	n.pods = slices.DeleteFunc(n.pods, func(other *pod) bool { return other == p })
	n.count(p, -1)
	n.index = nil
}

func (n *node) count(p *pod, delta int) {
	for name, amount := range p.requests.all {
		n.requested.add(name, int64(delta)*amount)
	}
	if p.DeletionTimestamp == nil {
		n.owned[p.owner] += delta
	}
	if p.hasAffinity() {
		n.withAffinity += delta
	}
}

// A pod holds what is dear to work out again for each node.
type pod struct {
	*corev1.Pod
	owner     types.UID
	priority  int32
	requests  amounts
	hostPorts []corev1.ContainerPort
	claims    []string
	// attract and repel are required. The terms of prefer carry weights, which are negative for repulsion.
	attract, repel, prefer []term
}

func parse(p *corev1.Pod) *pod {
	parsed := &pod{Pod: p, priority: corev1helpers.PodPriority(p), requests: requests(p), claims: pods.Claims(p)}
	if ref := metav1.GetControllerOfNoCopy(p); ref != nil {
		parsed.owner = ref.UID
	}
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
