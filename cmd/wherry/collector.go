package main

import (
	"context"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The heap grows by this much of itself between collections. Go's default is 100.
	leastGrowth, mostGrowth = 33, 200
	// Between these numbers of busy cores, the growth that is earned goes from none to mostGrowth.
	lightWork, heavyWork = 0.4, 1.4
	// largestRoom keeps a large heap from multiplying, at the price of more collections.
	largestRoom = 256 << 20
	// workMemory is the time over which past work is forgotten.
	workMemory = time.Second
	// roomMemory is the same for room. Objects are scattered over it by then, so to take it back between bursts would save nothing.
	roomMemory = time.Minute
	// startTime earns no room, since what is made then stays for good.
	startTime = 3 * time.Second
)

// paceCollector sets how far the heap may grow between collections, unless the user has with GOGC.
//
// Room saves the collector's time, but is slow to come back: Go moves no object, so the few that last are left
// scattered over all of it. The heap therefore stays tight, except while the work is heavy.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	debug.SetGCPercent(leastGrowth)
	starting, cancel := context.WithTimeout(ctx, startTime)
	defer cancel()
	var work workload
	percent, live := leastGrowth, []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for next := starting.Done(); ; next = nextCollection() {
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
		metrics.Read(live)
		work.note(time.Now(), cpuTime())
		// Setting it stops the world.
		if wanted := work.growthPercent(live[0].Value.Uint64()); wanted != percent {
			percent = wanted
			debug.SetGCPercent(percent)
		}
	}
}

// A workload follows how busy the process has been lately.
type workload struct {
	at  time.Time
	cpu time.Duration
	// earned is the highest that cores has lately been, up to heavyWork.
	cores, earned float64
}

// note takes the CPU time since the last call to be spread evenly. The first call counts none.
func (w *workload) note(now time.Time, cpu time.Duration) {
	elapsed := max(now.Sub(w.at), 1).Seconds()
	kept := math.Exp(-elapsed / workMemory.Seconds())
	w.at, w.cpu, w.cores = now, cpu, kept*w.cores+(1-kept)*(cpu-w.cpu).Seconds()/elapsed
	w.earned = max(w.earned*math.Exp(-elapsed/roomMemory.Seconds()), min(w.cores, heavyWork))
}

// growthPercent gives no room to light work, where the collector has little to do anyway.
func (w *workload) growthPercent(live uint64) int {
	percent := math.Round(mostGrowth * (w.earned - lightWork) / (heavyWork - lightWork))
	return max(leastGrowth, min(int(percent), int(100*largestRoom/max(live, 1))))
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // Every kernel has this clock.
	return time.Duration(used.Nano())
}

// stopHeapProfile ends the sampling of allocations, unless the user has asked for it in GODEBUG. Go keeps every
// call stack that it has sampled for good, which came to 6 MiB in a busy hour.
func stopHeapProfile() {
	if !strings.Contains(os.Getenv("GODEBUG"), "memprofilerate=") {
		runtime.MemProfileRate = 0
	}
}

// refuseHugePages matters where the kernel uses them unasked, as on Debian. It would fill in again what the heap gives back.
func refuseHugePages() {
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) // A refusal costs only memory.
}

// nextCollection is closed once a collection has found an object that nothing refers to. One that holds a pointer shares no block with others.
func nextCollection() <-chan struct{} {
	done := make(chan struct{})
	runtime.AddCleanup(new(*byte), func(done chan struct{}) { close(done) }, done)
	return done
}
