package scheduler

// siblings returns how many pods of the same controller a pod would join on a node and in its zone.
// Unless they have spread constraints of their own, such pods keep apart where they can.
func (a *attempt) siblings() func(*node) int {
	owner := a.pod.owner
	if owner == "" || len(a.spread) > 0 {
		return func(*node) int { return 0 }
	}
	zones, most := map[string]int{}, 0
	for _, n := range a.nodes {
		if n.zone != "" && a.selects(n) {
			zones[n.zone] += n.owned[owner]
			most = max(most, zones[n.zone])
		}
	}
	return func(n *node) int {
		inZone, ok := zones[n.zone]
		if !ok { // A node outside every zone must not look like one in an empty zone.
			inZone = most
		}
		return n.owned[owner] + inZone
	}
}
