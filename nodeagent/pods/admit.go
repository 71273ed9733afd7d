package pods

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/podspec"
)

// NodePressurePrefix starts the message of an eviction that is for the node's sake.
const NodePressurePrefix = "The node was low on resource: "

// admit books a new pod's needs, or says why the node will not run it. The scheduler has mostly seen to this,
// but a pod may name its node, and there may be several schedulers.
func (m *Manager) admit(ctx context.Context, pod *corev1.Pod) verdict {
	if pod.Status.StartTime != nil { // An earlier agent admitted it.
		m.ledger.book(withResources(pod, grantedInStatus(pod)))
		return verdict{}
	}
	if refusals := podspec.Refusals(pod, m.Features); len(refusals) > 0 {
		var fields []string
		for _, r := range refusals {
			fields = append(fields, r.String())
		}
		return verdict{refusals[0].Reason, "Pod was rejected: " + strings.Join(fields, "; ")}
	}
	why := m.misfit(pod, m.Node.Current())
	if why.Reason != "" {
		// The scheduler may have seen a newer Node than the agent has.
		why = m.misfit(pod, m.Node.Fetch(ctx))
	}
	if why.Reason != "" {
		return verdict{why.Reason, "Pod was rejected: " + why.Message}
	}
	m.ledger.book(pod)
	return verdict{}
}

func (m *Manager) misfit(pod *corev1.Pod, node *corev1.Node) verdict {
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !matches {
		return verdict{"NodeAffinity", "the node does not match the pod's nodeSelector or node affinity"}
	}
	for _, c := range node.Status.Conditions {
		taint := map[corev1.NodeConditionType]string{
			corev1.NodeDiskPressure: corev1.TaintNodeDiskPressure, corev1.NodeMemoryPressure: corev1.TaintNodeMemoryPressure,
			corev1.NodePIDPressure: corev1.TaintNodePIDPressure,
		}[c.Type]
		// A pod that tolerates the taint would be scheduled here again and again if it were rejected.
		exempt := podspec.Critical(pod) || c.Type == corev1.NodeMemoryPressure && podspec.QOS(pod) != corev1.PodQOSBestEffort ||
			slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool {
				return (t.Key == "" || t.Key == taint) && t.Effect != corev1.TaintEffectNoExecute
			})
		if taint != "" && c.Status == corev1.ConditionTrue && !exempt {
			return verdict{reasonEvicted, fmt.Sprintf("the node had condition %s", c.Type)}
		}
	}
	m.ledger.mu.Lock()
	defer m.ledger.mu.Unlock()
	return m.ledger.shortage(pod, node.Status.Allocatable)
}

// A ledger holds what the node has promised to the pods that have not finished.
type ledger struct {
	mu   sync.Mutex
	held map[types.UID]holding
}

type holding struct {
	requests corev1.ResourceList
	ports    []network.HostPort
}

func holdingOf(pod *corev1.Pod) holding {
	h := holding{podspec.Requests(pod), hostPorts(pod)}
	h.requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return h
}

func (l *ledger) book(pod *corev1.Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held[pod.UID] = holdingOf(pod)
}

func (l *ledger) free(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, uid)
}

// resize books a pod's new needs, or says whether it is worth waiting for room.
func (l *ledger) resize(pod *corev1.Pod, allocatable corev1.ResourceList) verdict {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, booked := l.held[pod.UID]; !booked { // It has finished.
		return verdict{}
	}
	if why := new(ledger).shortage(pod, allocatable); why.Reason != "" {
		return verdict{corev1.PodReasonInfeasible, why.Message}
	}
	if why := l.shortage(pod, allocatable); why.Reason != "" {
		return verdict{corev1.PodReasonDeferred, why.Message}
	}
	l.held[pod.UID] = holdingOf(pod)
	return verdict{}
}

// shortage says what the node lacks for a pod. The caller holds the lock.
func (l *ledger) shortage(pod *corev1.Pod, allocatable corev1.ResourceList) verdict {
	need, others := holdingOf(pod), maps.Clone(l.held)
	delete(others, pod.UID)
	for _, name := range slices.Sorted(maps.Keys(need.requests)) {
		var used resource.Quantity
		for _, h := range others {
			used.Add(h.requests[name])
		}
		// What a pod holds already is never in question, even if the node has since shrunk.
		wanted, capacity, total := need.requests[name], allocatable[name], used
		if total.Add(wanted); wanted.Cmp(l.held[pod.UID].requests[name]) > 0 && total.Cmp(capacity) > 0 {
			return verdict{"OutOf" + string(name), fmt.Sprintf("Node didn't have enough resource: %s, requested: %s, used: %s, capacity: %s", name, &wanted, &used, &capacity)}
		}
	}
	for _, h := range others {
		for _, port := range need.ports {
			if slices.ContainsFunc(h.ports, func(other network.HostPort) bool { return collide(port, other) }) {
				return verdict{"NodePorts", fmt.Sprintf("another pod on the node has hostPort %d/%s", port.HostPort, port.Protocol)}
			}
		}
	}
	return verdict{}
}

func collide(a, b network.HostPort) bool {
	all := func(p network.HostPort) bool { return !p.HostIP.IsValid() || p.HostIP.IsUnspecified() }
	return a.HostPort == b.HostPort && a.Protocol == b.Protocol && (all(a) || all(b) || a.HostIP == b.HostIP)
}
