package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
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
			unmapProgram()
			trimmed = total
		}
		previous = total
	}
}

// unmapProgram lets go of the pages of the program's own file. Most ran once, for the start or for work that is over,
// and the kernel reclaims a page sooner if nobody maps it. Those in use come back from its cache.
func unmapProgram() {
	self, err := procfs.Self()
	if err != nil {
		return
	}
	program, _ := self.Executable()
	mappings, _ := self.ProcMaps()
	for _, m := range mappings {
		// Only code is sure to be as the file has it. A loader may have changed read-only data.
		if m.Pathname == program && m.Perms.Execute {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.StartAddr, m.EndAddr-m.StartAddr, unix.MADV_DONTNEED) // It is only advice.
		}
	}
}
