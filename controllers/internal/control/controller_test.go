package control

import (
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
