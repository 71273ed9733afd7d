package hostnet

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
)

const (
	// settleTime lets a link get its route after its address, and a renewed lease put an address back.
	settleTime = 2 * time.Second
	// recheckTime covers notifications that were lost.
	recheckTime = 5 * time.Minute
)

// AwaitSuccessor returns the address that should take the place of one from PrimaryAddress, which may be none.
// An address is kept for as long as the host has it, unless it was only a stand-in while there was no network.
func AwaitSuccessor(ctx context.Context, addr netip.Addr) (netip.Addr, error) {
	ctx, cancel := context.WithCancel(ctx)
	updates := make(chan netlink.AddrUpdate, 64)
	if netlink.AddrSubscribe(updates, ctx.Done()) == nil {
		// The library's goroutine ends only once it has delivered what it holds.
		defer func() {
			go func() {
				for range updates {
				}
			}()
		}()
	}
	defer cancel()
	check := time.NewTimer(settleTime)
	defer check.Stop()
	for changes := updates; ; {
		select {
		case <-ctx.Done():
			return addr, ctx.Err()
		case update, open := <-changes:
			if !open {
				changes = nil
			} else if Addr(update.LinkAddress.IP).Is4() {
				check.Reset(settleTime)
			}
		case <-check.C:
			if next, err := PrimaryAddress(); err == nil && next != addr && !isSettled(addr) {
				return next, nil
			}
			check.Reset(recheckTime)
		}
	}
}

// isSettled reports whether an address is on a link that leads to other hosts. What cannot be told is.
func isSettled(addr netip.Addr) bool {
	addrs, err := addresses()
	for _, a := range addrs {
		if Addr(a.IP) == addr {
			link, err := net.InterfaceByIndex(a.LinkIndex)
			return !addr.IsLoopback() && (err != nil || !isDockerBridge(link.Name))
		}
	}
	return err != nil
}
