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
	// The heap grows by this much of itself between collections. The second is Go's default.
	leastGrowth, mostGrowth = 33, 100
	// largestRoom keeps a large heap from doubling, at the price of more collections.
	largestRoom = 192 << 20
	// Each percent of growth is earned by bytesPerPercent of allocation, which is forgotten over workMemory.
	// Between the two limits, that keeps the collector's share of a core the same.
	bytesPerPercent = 1 << 20
	workMemory      = time.Second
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
	percent, samples := leastGrowth, []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	for next := starting.Done(); ; next = nextCollection() {
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
		metrics.Read(samples)
		work.note(time.Now(), samples[0].Value.Uint64())
		// Setting it stops the world.
		if wanted := work.growthPercent(samples[1].Value.Uint64()); wanted != percent {
			percent = wanted
			debug.SetGCPercent(percent)
		}
	}
}

// A workload follows how much the process has allocated lately.
type workload struct {
	at     time.Time
	total  uint64
	lately float64
}

// note takes what has been allocated since the last call to be spread evenly over that time. The first call counts none of it.
func (w *workload) note(now time.Time, total uint64) {
	age := float64(max(now.Sub(w.at), 1)) / float64(workMemory)
	w.lately = w.lately*math.Exp(-age) - float64(total-w.total)*math.Expm1(-age)/age
	w.at, w.total = now, total
}

func (w *workload) growthPercent(live uint64) int {
	return int(max(leastGrowth, min(mostGrowth, uint64(w.lately)/bytesPerPercent, 100*largestRoom/max(live, 1))))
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
