package main

import (
	"runtime"
	"testing"
	"time"

	"pgregory.net/rapid"
)

const mib = 1 << 20

// work keeps some cores busy, and notes that at every step.
func (w *workload) work(cores float64, length, step time.Duration) {
	for range length / step {
		w.note(w.at.Add(step), w.cpu+time.Duration(cores*float64(step)))
	}
}

func TestTheHeapGetsRoomOnlyWhileWorkIsHeavy(t *testing.T) {
	var w workload
	w.note(time.Now(), 3*time.Second)
	for _, phase := range []struct {
		name         string
		cores        float64
		length, step time.Duration
		live         uint64
		want         int
	}{
		{"the start", 0, 0, time.Second, 0, 33},
		{"light work", 0.1, time.Minute, time.Second, 30 * mib, 33},
		{"a short burst", 1.5, 200 * time.Millisecond, 100 * time.Millisecond, 30 * mib, 33},
		{"half a core", 0.5, time.Minute, time.Second, 30 * mib, 33},
		{"moderate work", 0.9, time.Minute, time.Second, 30 * mib, 100},
		{"heavy work", 1.5, 2 * time.Second, 100 * time.Millisecond, 30 * mib, 200},
		{"a pause", 0, 3 * time.Second, 3 * time.Second, 30 * mib, 186},
		{"heavy work on a large heap", 1.5, time.Minute, 3 * time.Second, 512 * mib, 50},
		{"heavy work on a huge heap", 1.5, time.Minute, 3 * time.Second, 4096 * mib, 33},
		{"rest", 0.01, 70 * time.Second, 70 * time.Second, 30 * mib, 33},
	} {
		w.work(phase.cores, phase.length, phase.step)
		if got := w.growthPercent(phase.live); got != phase.want {
			t.Errorf("after %s the heap may grow by %d%%, want %d%%", phase.name, got, phase.want)
		}
	}
}

func TestRoomDoesNotDependOnHowOftenCollectionsCome(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		often, seldom := workload{at: time.Now()}, workload{at: time.Now()}
		for _, cores := range rapid.SliceOf(rapid.Float64Range(0, 2)).Draw(t, "cores") {
			often.work(cores, time.Second, 10*time.Millisecond)
			seldom.work(cores, time.Second, time.Second)
			// A peak between two collections may be dated a second early, in which room fades by under five points.
			if a, b := often.growthPercent(mib), seldom.growthPercent(mib); a > b+5 || b > a+1 {
				t.Fatalf("the heap may grow by %d%% or by %d%%", a, b)
			}
		}
	})
}

func TestTheHeapIsSampledOnlyOnRequest(t *testing.T) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	for setting, want := range map[string]int{"": 0, "gctrace=0": 0, "gctrace=0,memprofilerate=4096": 4096} {
		t.Setenv("GODEBUG", setting)
		runtime.MemProfileRate = 4096
		if stopHeapProfile(); runtime.MemProfileRate != want {
			t.Errorf("with GODEBUG=%s the rate is %d", setting, runtime.MemProfileRate)
		}
	}
}
