package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	quietPeriod = 10 * time.Second
	// quietBytes is more than heartbeats and probes allocate in a period.
	quietBytes = 2 << 20
	// busyBytes is an amount of garbage that is worth a collection.
	busyBytes = 16 << 20
)

// returnIdleMemory gives memory back to the host whenever work is followed by quiet. Go collects only
// when the heap grows, and keeps room for it to double, so an idle process would stay at its peak.
func returnIdleMemory(ctx context.Context) {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	var previous, trimmed uint64
	ticker := time.NewTicker(quietPeriod)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		metrics.Read(sample)
		total := sample[0].Value.Uint64()
		if total-previous < quietBytes && total-trimmed > busyBytes {
			debug.FreeOSMemory()
			trimmed = total
		}
		previous = total
	}
}
