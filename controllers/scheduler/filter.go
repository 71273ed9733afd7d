package scheduler

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"wherry.dev/wherry/controllers/internal/pods"
)

// An attempt is the search for one pod's node. Its objections are worded as Kubernetes words them, since
// people search for those words and autoscalers read them.
type attempt struct {
	*world
	pod      *pod
	selector nodeaffinity.RequiredNodeAffinity

	// These three depend on pods anywhere in the cluster, and so keep counts.
	affinity *affinity
	spread   spreads
	volumes  *podVolumes
}

// newAttempt also returns what rules out every node, if anything does.
func newAttempt(w *world, p *pod) (*attempt, string) {
	a := &attempt{world: w, pod: p, selector: nodeaffinity.GetRequiredNodeAffinity(p.Pod), affinity: newAffinity(w, p)}
	a.spread = a.newSpreads()
	var obstacle string
	if a.volumes, obstacle = w.storage.volumesOf(p); obstacle != "" {
		return nil, obstacle
	}
	a.countOthers()
	return a, ""
}

// count notes that another pod has come to a node, or left it.
func (a *attempt) count(other *pod, n *node, delta int) {
	a.affinity.count(other, n, delta)
	a.spread.count(other, n, delta)
	a.volumes.count(other, delta)
}

// objections returns why the pod cannot go on a node.
func (a *attempt) objections(n *node) []string {
	if reason := a.unsuited(n); reason != "" {
		return []string{reason}
	}
	if a.portTaken(n) {
		return []string{"node(s) didn't have free ports for the requested pod ports"}
	}
	if lacking := a.lacking(n); len(lacking) > 0 {
		return lacking
	}
	for _, object := range []func(*node) string{a.volumes.objection, a.spread.objection, a.affinity.objection} {
		if reason := object(n); reason != "" {
			return []string{reason}
		}
	}
	return nil
}

// unsuited returns an objection that would stand even if the node were empty.
func (a *attempt) unsuited(n *node) string {
	cordon := corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}
	if n.Spec.Unschedulable && !pods.Tolerates(a.pod.Spec.Tolerations, cordon) {
		return "node(s) were unschedulable"
	}
	if taint := a.barringTaint(n); taint != nil {
		return fmt.Sprintf("node(s) had untolerated taint {%s: %s}", taint.Key, taint.Value)
	}
	if !a.selects(n) {
		return "node(s) didn't match Pod's node affinity/selector"
	}
	return ""
}

func (a *attempt) barringTaint(n *node) *corev1.Taint {
	return pods.Untolerated(a.pod.Spec.Tolerations, n.Node, corev1.TaintEffectNoSchedule, corev1.TaintEffectNoExecute)
}

func (a *attempt) selects(n *node) bool {
	matches, _ := a.selector.Match(n.Node) // A malformed term matches nothing.
	return matches
}

func (a *attempt) portTaken(n *node) bool {
	anyAddress := func(ip string) bool { return ip == "" || ip == "0.0.0.0" }
	return slices.ContainsFunc(a.pod.hostPorts, func(want corev1.ContainerPort) bool {
		return slices.ContainsFunc(n.pods, func(other *pod) bool {
			return slices.ContainsFunc(other.hostPorts, func(held corev1.ContainerPort) bool {
				return want.HostPort == held.HostPort && want.Protocol == held.Protocol &&
					(want.HostIP == held.HostIP || anyAddress(want.HostIP) || anyAddress(held.HostIP))
			})
		})
	})
}

func (a *attempt) lacking(n *node) (reasons []string) {
	for name, amount := range a.pod.requests.all {
		switch {
		case amount == 0 || amount <= n.allocatable.of(name)-n.requested.of(name):
		case name == corev1.ResourcePods:
			reasons = append(reasons, "Too many pods")
		default:
			reasons = append(reasons, "Insufficient "+string(name))
		}
	}
	return reasons
}
