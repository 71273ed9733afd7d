package network

import "time"

const (
	// A pass owes a rest of some times its length, up to longestRest.
	restFactor, longestRest = 4, 25 * time.Millisecond
	// restCredit may be owed before any is taken. So a few changes in a row wait for no timer, which in an idle process fires late.
	restCredit = 4 * longestRest
)

// A pacer keeps a stream of changes from taking a whole core. At each commit the kernel checks every rule of the table,
// which takes 6 ms with 2,000 Services.
type pacer struct {
	owed      time.Duration
	lastEnded time.Time
}

// restAfter returns how long to wait after a pass. All time between passes counts as rest.
func (p *pacer) restAfter(began, ended time.Time) time.Duration {
	p.owed = max(p.owed-began.Sub(p.lastEnded), 0) + min(restFactor*ended.Sub(began), longestRest)
	p.lastEnded = ended
	return max(p.owed-restCredit, 0)
}
