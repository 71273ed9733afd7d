package pool

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"wherry.dev/wherry/apis/v1alpha1"
)

// resize returns a pool's replicas, given how many more nodes the pods that fit nowhere would take. It grows only
// once the last change has finished, since only then does it show what that did.
func resize(replicas int, bounds v1alpha1.Autoscale, members []member, needed int) int {
	replicas = max(replicas, count(members, func(m member) bool { return m.live() && m.holds != "" }))
	idle := count(members, func(m member) bool { return m.idle })
	empty := count(members, func(m member) bool { return m.live() && m.ready && !m.cordoned && m.tenants == 0 })
	switch {
	case count(members, member.live) != replicas:
	case needed == 0:
		replicas -= idle
	case slices.ContainsFunc(members, func(m member) bool { return m.live() && m.booting }):
	case empty == 0:
		replicas += needed
	default:
		// The pods refuse an empty node, and would refuse another. That one stays, or the pool would grow again.
		replicas -= min(idle, empty-1)
	}
	return min(max(replicas, int(bounds.Min)), int(bounds.Max))
}

func isUnschedulable(pod *corev1.Pod) bool {
	return pod.Spec.NodeName == "" && pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable
	})
}

// blankNode is what a new node of a pool would be like. Without one to go by, its size is unknown.
func blankNode(pool *v1alpha1.MachinePool, sample *corev1.Node) *corev1.Node {
	// One without a name would match the pods that ask for a node by its name, as those of DaemonSets do.
	node := &corev1.Node{Name: "-", Labels: map[string]string{corev1.LabelOSStable: "linux", v1alpha1.PoolLabel: pool.Name}}
	if sample != nil {
		node.Labels, node.Status.Allocatable = maps.Clone(sample.Labels), sample.Status.Allocatable
		delete(node.Labels, corev1.LabelHostname)
	}
	node.Labels = labels.Merge(node.Labels, pool.Spec.Template.Labels)
	return node
}

// take returns what is left of some room after a pod, or false if that does not fit.
func take(room corev1.ResourceList, pod *corev1.Pod) (corev1.ResourceList, bool) {
	if room == nil {
		return nil, true
	}
	requests, left := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{}), room.DeepCopy()
	requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	for name, amount := range requests {
		rest := left[name]
		if rest.Sub(amount); rest.Sign() < 0 {
			return room, false
		}
		left[name] = rest
	}
	return left, true
}

func fits(pod *corev1.Pod, node *corev1.Node) bool {
	matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node)
	_, hasRoom := take(node.Status.Allocatable, pod)
	return matches && hasRoom
}

// nodesFor packs pods that each fit a blank node onto as few as come easily.
func nodesFor(pods []*corev1.Pod, blank *corev1.Node) int {
	var rooms []corev1.ResourceList
	for _, pod := range pods {
		i := slices.IndexFunc(rooms, func(room corev1.ResourceList) bool {
			_, ok := take(room, pod)
			return ok
		})
		if i < 0 {
			i, rooms = len(rooms), append(rooms, blank.Status.Allocatable)
		}
		rooms[i], _ = take(rooms[i], pod)
	}
	return len(rooms)
}

// waitingFor returns the unschedulable pods that are a pool's to grow for. Each is that of the first pool that it
// fits and that can grow, so that two pools do not both grow for one.
func waitingFor(pool *v1alpha1.MachinePool, pools []v1alpha1.MachinePool, blank func(*v1alpha1.MachinePool) *corev1.Node, pods []corev1.Pod) (waiting []*corev1.Pod) {
	var earlier []*corev1.Node
	for i := range pools {
		other := &pools[i]
		// One that has just reached its limit may be starting the node for this very pod.
		if other.Name < pool.Name && other.Spec.Autoscale != nil && (other.Spec.Replicas < other.Spec.Autoscale.Max || other.Status.ReadyReplicas < other.Spec.Replicas) {
			earlier = append(earlier, blank(other))
		}
	}
	own := blank(pool)
	for i := range pods {
		pod := &pods[i]
		if isUnschedulable(pod) && fits(pod, own) && !slices.ContainsFunc(earlier, func(node *corev1.Node) bool { return fits(pod, node) }) {
			waiting = append(waiting, pod)
		}
	}
	return waiting
}
