package main

import (
	"context"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	"wherry.dev/wherry/test/lab"
)

// longIdle takes in what happens only every few minutes: collections, compaction and the renewal of watches.
const longIdle = 15 * time.Minute

// reportLongIdle leaves both systems alone over the same stretch of time, each with one pod.
// They share the cores, so its figures are less exact than those of the idle minute.
func reportLongIdle(ctx context.Context, binary string) error {
	var ours, theirs figures
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() (err error) {
		ours, err = onFreshHost(ctx, wherrySystem(binary), measureLongIdle)
		return err
	})
	both.Go(func() (err error) {
		theirs, err = onFreshHost(ctx, upstreamSystem, measureLongIdle)
		return err
	})
	if err := both.Wait(); err != nil {
		return err
	}
	writeTable(os.Stdout, rows(idleGoals, theirs, ours))
	return nil
}

func measureLongIdle(ctx context.Context, host *lab.Host, s system) (f figures, err error) {
	if _, err := begin(ctx, host, s); err != nil {
		return f, err
	}
	// By then, the other system has started too.
	if err := sleep(ctx, time.Minute); err != nil {
		return f, err
	}
	err = f.measureIdle(ctx, host, s, longIdle)
	return f, err
}

func (f *figures) measureIdle(ctx context.Context, host *lab.Host, s system, window time.Duration) error {
	used, err := surveyOver(ctx, host, s.programs, window)
	f.idle, f.idleCPU, f.idleWrites = used.memory, used.cpu.Seconds()/window.Seconds(), float64(used.written)*float64(24*time.Hour/window)
	return err
}
