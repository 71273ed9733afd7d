package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// InScratchNamespace calls f on a thread in an empty network namespace, which ends with the call. It is for
// trying what the kernel can do, without any effect on the host.
func InScratchNamespace(f func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err == nil {
			defer home.Close()
			err = unix.Unshare(unix.CLONE_NEWNET)
		}
		if err != nil {
			runtime.UnlockOSThread()
			result <- fmt.Errorf("making a network namespace: %w", err)
			return
		}
		err = f()
		// A thread that cannot go home stays locked, and so ends with its goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// OwnRoutes returns the routes that Wherry has made, in any table.
func OwnRoutes() ([]netlink.Route, error) {
	return Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Protocol: RouteProtocol, Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_PROTOCOL|netlink.RT_FILTER_TABLE)
	})
}

// RemoveOwnRoutes removes them.
func RemoveOwnRoutes() error {
	routes, err := OwnRoutes()
	for _, route := range routes {
		route.Flags &= unix.RTNH_F_ONLINK // The others are the kernel's to set.
		if failure := netlink.RouteDel(&route); failure != nil && !errors.Is(failure, unix.ESRCH) {
			err = errors.Join(err, fmt.Errorf("removing the route to %s: %w", route.Dst, failure))
		}
	}
	return err
}

// RoutesToPeer reports whether Wherry leads a range to another node, and by which link.
func RoutesToPeer(podCIDR netip.Prefix) (link string, ok bool) {
	routes, _ := OwnRoutes()
	i := slices.IndexFunc(routes, func(r netlink.Route) bool { return r.Gw != nil && Prefix(r.Dst) == podCIDR })
	if i < 0 {
		return "", false
	}
	return linkName(routes[i].LinkIndex), true
}

// Has reports whether an address is one of the host's own.
func Has(addr netip.Addr) bool {
	own, _ := addresses()
	return slices.ContainsFunc(own, func(a netlink.Addr) bool { return Addr(a.IP) == addr })
}
