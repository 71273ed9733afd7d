package node

import (
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

func TestOnlyNodesLostTogetherStopEviction(t *testing.T) {
	now := time.Now()
	for name, c := range map[string]struct {
		nodes int
		began []time.Time
		want  bool
	}{
		"one of two":            {2, []time.Time{now}, false},
		"two of three":          {3, []time.Time{now, now.Add(-time.Minute)}, true},
		"one more, a day later": {3, []time.Time{now, now.Add(-24 * time.Hour)}, false},
		"one that never ran":    {3, []time.Time{now, {}}, false},
		"most of those left":    {4, []time.Time{now, now, {}}, true},
	} {
		troubles := map[types.UID]time.Time{}
		for i, began := range c.began {
			troubles[types.UID(fmt.Sprint(i))] = began
		}
		if got := isWidespread(now, troubles, c.nodes); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestANodeIsProbedAfreshWhenAGeneralOutageEnds(t *testing.T) {
	now, s := time.Now(), silence{dead: true}
	if s.setWidespread(false, now); !s.dead {
		t.Error("a node that died alone is no longer dead")
	}
	s.setWidespread(true, now)
	if s.setWidespread(false, now); s.dead || !s.nextProbe.After(now) {
		t.Errorf("after the outage it is %+v", s)
	}
}
