package node

import (
	"testing"
	"time"

	"wherry.dev/wherry/internal/cluster"
)

func TestNodesThatReturnTogetherBeatApartAndNeverLate(t *testing.T) {
	const nodes, slots, took = 5000, 10, time.Millisecond
	var beats [slots]int
	for range nodes {
		next := took + pauseAfter(took, false, false)
		if next >= cluster.HeartbeatInterval {
			t.Fatalf("a beat follows the last after %s", next)
		}
		beats[next*slots/cluster.HeartbeatInterval]++
	}
	for _, count := range beats {
		if count > 2*nodes/slots {
			t.Fatalf("the beats fall into the tenths of an interval as %v", beats)
		}
	}
	if next := took + pauseAfter(took, false, true); next != cluster.HeartbeatInterval {
		t.Errorf("steady beats are %s apart", next)
	}
}
