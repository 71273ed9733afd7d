package control

import (
	"slices"
	"testing"
	"time"
)

func TestOnlyLongWaitsAreCut(t *testing.T) {
	for _, short := range []time.Duration{0, time.Second, 30 * time.Minute} {
		if got := bounded(short); got != short {
			t.Errorf("a wait of %v became %v", short, got)
		}
	}
	if got := bounded(7 * 24 * time.Hour); got < 30*time.Minute || got > 2*time.Hour {
		t.Errorf("a wait of a week became %v", got)
	}
}

func TestRechecksThatBeginTogetherDriftApart(t *testing.T) {
	waits := make([]time.Duration, 500)
	for i := range waits {
		waits[i] = Spread(time.Minute)
	}
	if first, last := slices.Min(waits), slices.Max(waits); first < time.Minute || last > 90*time.Second || last-first < 20*time.Second {
		t.Errorf("waits of a minute became %v to %v", first, last)
	}
}
