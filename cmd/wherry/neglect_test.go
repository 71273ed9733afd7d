package main

import (
	"errors"
	"testing"
	"time"

	clocktesting "k8s.io/utils/clock/testing"
)

// stepUntil sets a clock to each time in turn, and checks that run returns at the last and no sooner.
func stepUntil(t *testing.T, clock *clocktesting.FakeClock, run func() error, times ...time.Time) error {
	t.Helper()
	done := make(chan error, 1)
	go func() { done <- run() }()
	for _, next := range times {
		for ; !clock.HasWaiters(); time.Sleep(time.Millisecond) {
			if len(done) > 0 {
				t.Fatalf("it returned %v at %s", <-done, clock.Now())
			}
		}
		clock.SetTime(next)
	}
	select {
	case err := <-done:
		return err
	case <-time.After(time.Minute):
		t.Fatalf("it still waits at %s", clock.Now())
		return nil
	}
}

var today = time.Date(2027, time.March, 1, 0, 0, 0, 0, time.UTC)

func TestAHostIn1970WaitsForItsClock(t *testing.T) {
	clock := clocktesting.NewFakeClock(time.Unix(0, 0))
	if err := stepUntil(t, clock, func() error { return awaitClock(t.Context(), clock) }, time.Unix(60, 0), time.Unix(3600, 0), today); err != nil {
		t.Error(err)
	}
}

func TestOnlyALeapThatEndangersCertificatesRestarts(t *testing.T) {
	clock := clocktesting.NewFakeClock(today)
	err := stepUntil(t, clock, func() error { return followClock(t.Context(), clock) }, today.Add(time.Minute), today.AddDate(0, 0, 14), today.AddDate(2, 0, 0))
	if !errors.Is(err, errRestart) {
		t.Errorf("got %v, want a restart", err)
	}
}
