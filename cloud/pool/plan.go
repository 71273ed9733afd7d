package pool

import (
	"cmp"
	"slices"
)

// A member is a Machine, as far as the pool's decisions go.
type member struct {
	name string
	// current says that it was made from the present template.
	current, ready bool
	// booting says that it has not been ready yet, or not for long enough to have been given pods.
	booting  bool
	cordoned bool
	// idle says that it has been empty for long enough.
	idle bool
	// broken is lost or failed.
	broken, deleting bool
	// holds names data that would be lost with it.
	holds string
	// tenants counts its pods, other than those of DaemonSets.
	tenants int
	// trouble is what it says of itself while it is not ready.
	trouble string
}

func (m member) live() bool { return !m.broken && !m.deleting }

// A plan is the next move toward the spec. The zero plan means that there is nothing to do now.
type plan struct {
	Create int
	Delete []string
}

func count(members []member, is func(member) bool) int {
	return len(slices.DeleteFunc(slices.Clone(members), func(m member) bool { return !is(m) }))
}

func before(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// decide replaces one machine at a time, and removes a ready one only while enough others are ready.
// It never removes one that holds data.
func decide(replicas int, members []member) (p plan) {
	live := count(members, member.live)
	ready := count(members, func(m member) bool { return m.live() && m.ready })
	outdated := count(members, func(m member) bool { return m.live() && !m.current && m.holds == "" })
	draining := count(members, func(m member) bool { return m.deleting && m.ready && m.holds == "" })
	if p.Create = max(replicas-live, 0); outdated > 0 && live == replicas && draining == 0 {
		p.Create = 1
	}
	// Machines that fail faster than they can be removed must not pile up.
	wrecks := count(members, func(m member) bool { return !m.live() && !m.ready && m.holds == "" })
	p.Create = min(p.Create, max(2*replicas+1-live-wrecks, 0))
	for _, m := range slices.SortedFunc(slices.Values(members), func(a, b member) int {
		return cmp.Or(before(!a.ready, !b.ready), before(a.idle, b.idle), before(a.tenants == 0, b.tenants == 0),
			before(!a.current, !b.current), cmp.Compare(a.tenants, b.tenants), cmp.Compare(b.name, a.name))
	}) {
		// One beyond the replicas is the replacement of an outdated one.
		keep := replicas
		if m.current {
			keep += min(outdated, 1)
		}
		switch {
		case m.deleting || m.holds != "":
		case m.broken:
			p.Delete = append(p.Delete, m.name)
		case live > keep && (!m.ready || ready > replicas):
			p.Delete = append(p.Delete, m.name)
			if live--; m.ready {
				ready--
			}
			if !m.current {
				outdated--
			}
		}
	}
	return p
}
