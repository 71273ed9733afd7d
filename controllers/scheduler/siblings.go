package scheduler

import (
	corev1 "k8s.io/api/core/v1"
)

// siblings returns how many pods of the same controller a pod would join on a node and in its zone.
// Unless they have spread constraints of their own, such pods keep apart where they can.
func (a *attempt) siblings() func(*node) int {
	owner := a.pod.owner
	if owner == "" || len(a.spread) > 0 {
		return func(*node) int { return 0 }
	}
	zones, most := map[string]int{}, 0
	for _, n := range a.nodes {
		if zone, ok := n.Labels[corev1.LabelTopologyZone]; ok && a.selects(n) {
			zones[zone] += n.owned[owner]
			most = max(most, zones[zone])
		}
	}
	return func(n *node) int {
		inZone, ok := zones[n.Labels[corev1.LabelTopologyZone]]
		if !ok { // A node outside every zone must not look like one in an empty zone.
			inZone = most
		}
		return n.owned[owner] + inZone
	}
}
