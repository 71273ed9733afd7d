package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	quietPeriod = 10 * time.Second
	// quietBytes is more than heartbeats and probes allocate in a period.
	quietBytes = 2 << 20
	// busyBytes is an amount of garbage that is worth a collection.
	busyBytes = 16 << 20

	// Work shows within a glance, as more than stirBytes allocated.
	glance    = 250 * time.Millisecond
	stirBytes = 1 << 20

	// A timer may fire this much later than it is due. The first is the kernel's default.
	busySlack, idleSlack = 50 * time.Microsecond, 100 * time.Millisecond
)

// restWhenIdle makes the process as cheap as it can be whenever work is followed by quiet.
//
// Go collects only when the heap grows, and keeps room for it to grow, so an idle process would stay at its peak.
// And the libraries have some thirty timers that cannot be turned off. They do next to nothing, but waking for each
// is most of the idle CPU. With slack, the kernel serves several with one wake-up. Packets and events never wait for it.
func restWhenIdle(ctx context.Context) {
	var trimmed uint64
	for {
		// This comes first, since a process that replaced an idle one has its slack.
		setTimerSlack(busySlack)
		withdraw := lendProcessor()
		total, ok := awaitAllocation(ctx, quietPeriod, func(bytes uint64) bool { return bytes < quietBytes })
		if withdraw(); !ok {
			return
		}
		if total-trimmed > busyBytes {
			debug.FreeOSMemory()
			unmapFiles()
			trimmed = total
		}
		setTimerSlack(idleSlack)
		// A long rest is cut short too, to give back what has expired during it.
		awaitAllocation(ctx, glance, func(bytes uint64) bool {
			total += bytes
			return bytes > stirBytes || total-trimmed > busyBytes
		})
	}
}

// lendProcessor lets Go run one thread more than there are cores, unless the user has set GOMAXPROCS. A thread that waits
// for the disk keeps its place until the runtime notices, and the store does so at every write.
func lendProcessor() (withdraw func()) {
	if os.Getenv("GOMAXPROCS") != "" {
		return func() {}
	}
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	return runtime.SetDefaultGOMAXPROCS
}

// awaitAllocation returns the bytes allocated so far, after a period whose own share passes a test, unless ctx ends.
func awaitAllocation(ctx context.Context, period time.Duration, passes func(bytes uint64) bool) (total uint64, ok bool) {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	err := wait.PollUntilContextCancel(ctx, period, false, func(context.Context) (bool, error) {
		previous := sample[0].Value.Uint64()
		metrics.Read(sample)
		total = sample[0].Value.Uint64()
		return passes(total - previous), nil
	})
	return total, err == nil
}

// setTimerSlack does nothing without CAP_SYS_NICE, which it takes to set that of another thread. Go can make each thread
// set its own, but stops the world until all have, and one that waits for a slow disk or a dead mount would freeze the server.
func setTimerSlack(slack time.Duration) {
	want := fmt.Appendln(nil, slack.Nanoseconds())
	// A thread that begins meanwhile may have inherited the old value.
	for range 3 {
		threads, _ := os.ReadDir("/proc/self/task")
		var stale []string
		for _, thread := range threads {
			path := "/proc/" + thread.Name() + "/timerslack_ns"
			if have, err := os.ReadFile(path); errors.Is(err, fs.ErrPermission) {
				return
			} else if err == nil && !bytes.Equal(have, want) {
				stale = append(stale, path)
			}
		}
		if len(stale) == 0 {
			return
		}
		for _, path := range stale {
			_ = os.WriteFile(path, want, 0) // The thread may have ended.
		}
	}
}

// unmapFiles lets go of the pages of the program's own file, and of the store's. Most served once, for the start or for work that is over,
// and the kernel reclaims a page sooner if nobody maps it. Those in use come back from its cache.
func unmapFiles() {
	self, err := procfs.Self()
	if err != nil || !isStatic() {
		return
	}
	program, _ := self.Executable()
	mappings, _ := self.ProcMaps()
	for _, m := range mappings {
		if !m.Perms.Write && (m.Pathname == program || (m.Perms.Shared && m.Inode != 0)) {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.StartAddr, m.EndAddr-m.StartAddr, unix.MADV_DONTNEED) // It is only advice.
		}
	}
}

// isStatic reports whether the program ran without a loader, which would have changed pages that are now read-only.
func isStatic() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) &&
		slices.Contains(build.Settings, debug.BuildSetting{Key: "-buildmode", Value: "exe"})
}
