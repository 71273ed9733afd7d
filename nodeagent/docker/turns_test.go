package docker

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestPodsThatHaveBegunAreFinishedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pods, calls = 40, 4
		line, began := newTurns(2), time.Now()
		call := func(context.Context) error { time.Sleep(time.Second); return nil }
		ready := make([]time.Duration, pods)
		var all sync.WaitGroup
		for pod := range pods {
			all.Go(func() {
				err := line.takeAsNewcomer(t.Context(), call)
				for i := 1; i < calls && err == nil; i++ {
					err = line.take(t.Context(), call)
				}
				if ready[pod] = time.Since(began); err != nil {
					t.Error(err)
				}
			})
		}
		all.Wait()
		slices.Sort(ready)
		least := pods * calls / 2 * time.Second
		if ready[pods/2] > least*2/3 || ready[pods-1] > least+calls*time.Second {
			t.Errorf("work that takes %s made pods ready after %v", least, ready)
		}
	})
}

func TestANewcomerThatGivesUpLetsTheNextIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		line := newTurns(1)
		go func() {
			_ = line.take(t.Context(), func(context.Context) error { time.Sleep(time.Minute); return nil })
		}()
		synctest.Wait()
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		call := func(context.Context) error { return nil }
		if line.takeAsNewcomer(impatient, call) == nil {
			t.Error("a call was made out of turn")
		}
		if err := line.takeAsNewcomer(t.Context(), call); err != nil {
			t.Error(err)
		}
	})
}
