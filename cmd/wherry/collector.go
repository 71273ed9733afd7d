package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// paceCollector sets how far the heap may grow between collections, unless the user has with GOGC.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	// What is made at the start stays for good. With more room, it would lie scattered among holes where the garbage was.
	const start, startPercent = 3 * time.Second, 50
	debug.SetGCPercent(startPercent)
	percent, sample := startPercent, []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	starting, cancel := context.WithTimeout(ctx, start)
	defer cancel()
	for next := starting.Done(); ; next = nextCollection() {
		select {
		case <-ctx.Done():
			return
		case <-next:
		}
		metrics.Read(sample)
		if wanted := growthPercent(sample[0].Value.Uint64()); wanted != percent {
			percent = wanted
			debug.SetGCPercent(percent)
		}
	}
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

// growthPercent lets a small heap double, as Go does: with more room, what lasts is scattered over pages that cannot
// be given back. A large heap gets less, and pays for it with more collections.
func growthPercent(live uint64) int {
	const room = 192 << 20
	return int(min(100, max(100*room/max(live, 1), 33)))
}
