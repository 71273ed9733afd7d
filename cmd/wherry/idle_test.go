package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestTimerSlackReachesAThreadThatTakesNoSignal(t *testing.T) {
	// Like one that waits for a disk.
	thread, resume, slack := make(chan int), make(chan struct{}), make(chan int, 1)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		var all unix.Sigset_t
		for i := range all.Val {
			all.Val[i] = ^all.Val[i]
		}
		if err := unix.PthreadSigmask(unix.SIG_BLOCK, &all, nil); err != nil {
			t.Error(err)
		}
		thread <- unix.Gettid()
		<-resume
		nanoseconds, _ := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
		slack <- nanoseconds
	}()
	_, err := os.ReadFile(fmt.Sprintf("/proc/%d/timerslack_ns", <-thread))
	defer setTimerSlack(busySlack)
	setTimerSlack(idleSlack)
	close(resume)
	if errors.Is(err, fs.ErrPermission) {
		t.Skip("this needs CAP_SYS_NICE")
	}
	if got := time.Duration(<-slack); got != idleSlack {
		t.Errorf("the thread has a slack of %v", got)
	}
}

func TestASpareProcessorIsGivenBackAndNeverOverridesTheUser(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	runtime.SetDefaultGOMAXPROCS()
	usual := runtime.GOMAXPROCS(0)
	for setting, spare := range map[string]int{"": 1, "8": 0} {
		t.Setenv("GOMAXPROCS", setting)
		withdraw := lendProcessor()
		busy := runtime.GOMAXPROCS(0)
		if withdraw(); busy != usual+spare || runtime.GOMAXPROCS(0) != usual {
			t.Errorf("with GOMAXPROCS=%q there were %d processors, then %d, then %d", setting, usual, busy, runtime.GOMAXPROCS(0))
		}
	}
}

func TestMemoryIsGivenBackAfterWorkAndNowAndThenAtRest(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	synctest.Test(t, func(t *testing.T) {
		go restWhenIdle(t.Context())
		for _, stretch := range []struct {
			name                 string
			seconds, bytesInEach int
			least, most          uint32
		}{
			{"work", 60, 2 << 20, 0, 0},
			{"the quiet after it", 30, 0, 1, 1},
			{"a long rest with heartbeats", 600, 64 << 10, 2, 3},
		} {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for range stretch.seconds {
				runtime.KeepAlive(make([]byte, stretch.bytesInEach))
				time.Sleep(time.Second)
			}
			runtime.ReadMemStats(&after)
			if times := after.NumForcedGC - before.NumForcedGC; times < stretch.least || times > stretch.most {
				t.Errorf("during %s, memory was given back %d times", stretch.name, times)
			}
		}
	})
}
