package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/types"
)

type source struct {
	mu     sync.Mutex
	list   []Summary
	down   error
	health error
	woken  []types.UID
	left   types.UID
	events chan types.UID
	failed chan error
}

func (s *source) Subscribe(context.Context) (<-chan types.UID, <-chan error) {
	return s.events, s.failed
}

func (s *source) List(context.Context, types.UID) (list []Summary, err error) {
	s.do(func() { list, err = s.list, s.down })
	return list, err
}

func (s *source) do(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func TestGeneratorMakesUpForLostEventsAndOutages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := Summary{ID: "1", PodUID: "a", State: Running}, Summary{ID: "2", PodUID: "b", State: Running}
		s := &source{list: []Summary{a, b}, events: make(chan types.UID), failed: make(chan error)}
		g := Generator{
			Source: s,
			Wake:   func(uid types.UID) { s.do(func() { s.woken = append(s.woken, uid) }) },
			Tended: func(uid types.UID) (tended bool) {
				s.do(func() { tended = uid != s.left })
				return tended
			},
			Health: func(err error) { s.do(func() { s.health = err }) },
		}
		go g.Run(t.Context())
		expect := func(when string, healthy bool, want ...types.UID) {
			t.Helper()
			time.Sleep(2 * defaultRelist)
			s.do(func() {
				slices.Sort(s.woken)
				if diff := cmp.Diff(want, slices.Compact(s.woken)); diff != "" || healthy != (s.health == nil) {
					t.Errorf("%s: health %v, woken (-want +got):\n%s", when, s.health, diff)
				}
				s.woken = nil
			})
		}
		expect("at the start", true, "a", "b")
		expect("when idle", true)
		s.events <- "b"
		expect("after an event", true, "b")
		a.State = Exited
		s.do(func() { s.list = []Summary{a, b} })
		expect("after an exit with no event", true, "a")
		s.do(func() { s.list = []Summary{b} })
		expect("after a removal with no event", true, "a")
		s.do(func() { s.down = errors.New("down") })
		s.failed <- errors.New("down")
		expect("while the engine is down", false)
		s.do(func() { s.down = nil })
		expect("when it is back", true, "b")
		s.do(func() { s.left = "b" })
		expect("when a container has outlasted its pod's worker", true, "b")
	})
}
