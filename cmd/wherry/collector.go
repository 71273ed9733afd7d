package main

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// paceCollector sets how far the heap may grow between collections, unless the user has with GOGC.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	// What is made at the start stays for good. With more room, it would lie scattered among holes where the garbage was.
	const period, startPercent = 3 * time.Second, 50
	debug.SetGCPercent(startPercent)
	percent, sample := startPercent, []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	_ = wait.PollUntilContextCancel(ctx, period, false, func(context.Context) (bool, error) { // It ends only with ctx.
		metrics.Read(sample)
		if wanted := growthPercent(sample[0].Value.Uint64()); wanted != percent {
			percent = wanted
			debug.SetGCPercent(percent)
		}
		return false, nil
	})
}

// growthPercent lets a small heap triple while there is work. A large one gets less, and pays for it with more collections.
func growthPercent(live uint64) int {
	const room = 192 << 20
	return int(min(200, max(100*room/max(live, 1), 33)))
}
