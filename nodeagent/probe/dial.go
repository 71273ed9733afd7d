package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// DialIn opens a TCP connection from inside a network namespace. A name is looked up on the host.
func DialIn(ctx context.Context, netNS, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addrs := []string{"127.0.0.1", "::1"}
	if host != "localhost" {
		if addrs, err = net.DefaultResolver.LookupHost(ctx, host); err != nil {
			return nil, err
		}
	}
	ns, err := os.Open(netNS)
	if err != nil {
		return nil, fmt.Errorf("entering the pod's network: %w", err)
	}
	defer ns.Close()

	var conn net.Conn
	done := make(chan error)
	go func() {
		done <- inNamespace(ns, func() (first error) {
			// Given a bare address, the dialer makes its socket on this thread.
			for _, addr := range addrs {
				c, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(addr, port))
				if conn = c; err == nil {
					return nil
				} else if first == nil {
					first = err
				}
			}
			return first
		})
	}()
	err = <-done
	return conn, err
}

// inNamespace must be the last act of its goroutine: a thread that cannot go back stays locked, and so ends with it.
func inNamespace(ns *os.File, do func() error) error {
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer home.Close()
	if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
		return errors.Join(errors.New("entering the pod's network"), err)
	}
	err = do()
	if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
		runtime.UnlockOSThread()
	}
	return err
}
