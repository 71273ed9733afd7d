package chaos

import (
	"slices"
	"strings"
	"testing"
)

func TestTheCheckerFailsABrokenHistory(t *testing.T) {
	one, two := Value{1, "a"}, Value{2, "b"}
	sound := func() History {
		return History{
			Calls: []Call{
				{Key: "k", Start: 1, End: 2, Wrote: one},
				{Key: "k", Start: 3, End: 4, Wrote: Value{1, "late"}, Outcome: Conflict},
				{Key: "k", Start: 5, End: 6, Found: one, Wrote: Value{2, "vanished"}, Outcome: Unknown},
				{Key: "k", Start: 5, End: 6, Found: one, Wrote: two, Outcome: Unknown},
				{Key: "k", Start: 7, End: 8, Found: one},
				{Key: "k", Start: 9, End: 10, Found: two},
			},
			Watches:  [][]Change{{{"k", 10, one}, {"k", 11, two}}},
			Promised: map[string]string{"s": "ip", "t": "ip"}, Dropped: map[string]bool{"s": true},
			Holdings: []Holding{{"s", "ip", false}, {"s", "ip", true}, {"t", "ip", false}},
		}
	}
	if err := sound().Check(); err != nil {
		t.Fatalf("a sound history: %v", err)
	}
	for name, tc := range map[string]struct {
		damage func(*History)
		want   string
	}{
		"lost write":     {func(h *History) { h.Calls[4].Found = Value{} }, "not linearizable"},
		"stale read":     {func(h *History) { h.Calls = append(h.Calls, Call{Key: "k", Start: 11, End: 12, Found: one}) }, "not linearizable"},
		"two winners":    {func(h *History) { h.Calls[1].Outcome = Done }, "not linearizable"},
		"skipped event":  {func(h *History) { h.Watches[0] = h.Watches[0][1:] }, "skips"},
		"missing end":    {func(h *History) { h.Watches[0] = h.Watches[0][:1] }, "skips"},
		"repeated event": {func(h *History) { h.Watches[0] = append(h.Watches[0], h.Watches[0][1]) }, "reorders"},
		"double address": {func(h *History) { h.Holdings = slices.Delete(h.Holdings, 1, 2) }, "given twice"},
		"lost Service":   {func(h *History) { h.Holdings = h.Holdings[:2] }, "is lost"},
	} {
		h := sound()
		if tc.damage(&h); h.Check() == nil || !strings.Contains(h.Check().Error(), tc.want) {
			t.Errorf("%s: got %v, want %q", name, h.Check(), tc.want)
		}
	}
}
