package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/internal/pki"
)

// errRestart asks for a new start, which takes a second and stops no pod. That is how every part, certificate
// and listener learns of a change to the host, with no path of its own for it.
var errRestart = errors.New("starting again")

// restart replaces the process, which keeps its id.
func restart() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	return syscall.Exec(program, os.Args, os.Environ())
}

// earliestYear is before Wherry was written.
const earliestYear = 2025

const unsetClockCheck, clockCheck = time.Second, 30 * time.Second

// awaitClock holds the start back while the clock has not been set. Certificates, tokens, schedules and the
// times in objects would all be wrong.
func awaitClock(ctx context.Context, c clock.Clock) error {
	for first := true; c.Now().Year() < earliestYear; first = false {
		if first {
			klog.FromContext(ctx).Error(nil, "Waiting for the clock to be set: turn on time synchronisation, or set it with date", "now", c.Now())
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-c.After(unsetClockCheck):
		}
	}
	return nil
}

// followClock ends when the clock leaps so far that the certificates in use may have run out.
func followClock(ctx context.Context, c clock.Clock) error {
	for {
		// Round(0) compares by the wall clock.
		before := c.Now().Round(0)
		select {
		case <-ctx.Done():
			return nil
		case <-c.After(clockCheck):
		}
		if leap := c.Now().Sub(before); leap > pki.RenewAfter {
			return fmt.Errorf("%w: the clock has moved on by %.0f days", errRestart, leap.Hours()/24)
		}
	}
}

// awaitAddress returns the host's address, once it has one.
func awaitAddress(ctx context.Context) (netip.Addr, error) {
	addr, err := hostnet.PrimaryAddress()
	if err == nil {
		return addr, nil
	}
	klog.FromContext(ctx).Error(err, "Waiting for the network")
	return hostnet.AwaitSuccessor(ctx, addr)
}

// followAddress ends when the host has moved to another address.
func followAddress(ctx context.Context, addr netip.Addr) error {
	if next, err := hostnet.AwaitSuccessor(ctx, addr); err == nil {
		return fmt.Errorf("%w: the host's address has changed from %s to %s", errRestart, addr, next)
	}
	return nil
}
