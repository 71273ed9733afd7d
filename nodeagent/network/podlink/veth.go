package podlink

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/internal/hostnet/netns"
)

const podInterface = "eth0"

var (
	// gateway is no one's address: a pod knows it only as a fixed neighbour, which is the host's end.
	gateway = netip.MustParseAddr("169.254.1.1")
	// hostMAC is set at creation, because udev replaces an address that the kernel drew at random.
	hostMAC = net.HardwareAddr{0x02, 0x77, 0, 0, 0, 1}
)

// openNamespace pins a pod's namespace, whose path may come to mean another when its process dies.
func openNamespace(path string) (*os.File, error) {
	namespace, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("opening the pod's network namespace: %w", err)
	}
	theirs, err := namespace.Stat()
	if err != nil {
		return nil, errors.Join(err, namespace.Close())
	}
	// Not /proc/self, which shows the main thread: that may be visiting a pod.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	ours, err := os.Stat("/proc/thread-self/ns/net")
	if err != nil {
		return nil, errors.Join(err, namespace.Close())
	}
	if os.SameFile(ours, theirs) {
		return nil, errors.Join(fmt.Errorf("%s is the host's own network namespace", path), namespace.Close())
	}
	return namespace, nil
}

func inside(namespace *os.File, f func() error) error {
	return netns.Do(fmt.Sprintf("/proc/self/fd/%d", namespace.Fd()), f)
}

// wire makes the link unless it is complete. The host's route comes last, so its presence shows that it is.
func wire(name string, namespace *os.File, addr, nodeIP netip.Addr) error {
	if complete, err := isWired(name, namespace, addr); complete || err != nil {
		return err
	}
	if err := remove(name); err != nil {
		return err
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.HardwareAddr, veth.MTU = name, hostMAC, Uplink(nodeIP).MTU
	veth.PeerName, veth.PeerNamespace = podInterface, netlink.NsFd(namespace.Fd())
	if err := netlink.LinkAdd(veth); errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("the kernel lacks veth links (module veth): %w", err)
	} else if err != nil {
		return fmt.Errorf("creating link %s: %w", name, err)
	}
	if err := configure(veth, namespace, addr); err != nil {
		return errors.Join(fmt.Errorf("setting up link %s: %w", name, err), remove(name))
	}
	return nil
}

func isWired(name string, namespace *os.File, addr netip.Addr) (bool, error) {
	link, err := netlink.LinkByName(name)
	if isNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("reading link %s: %w", name, err)
	}
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 || routes[0].LinkIndex != link.Attrs().Index {
		return false, nil
	}
	var peer netlink.Link
	err = inside(namespace, func() (err error) {
		peer, err = netlink.LinkByIndex(link.Attrs().ParentIndex)
		return err
	})
	if isNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("reading the pod's end of link %s: %w", name, err)
	}
	return peer.Attrs().ParentIndex == link.Attrs().Index, nil
}

func configure(link netlink.Link, namespace *os.File, addr netip.Addr) error {
	// The rules see only IPv4. With IPv6, a pod could reach the host past them, or advertise itself as its router.
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+link.Attrs().Name+"/disable_ipv6", []byte("1"), 0)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return err
	}
	if err := inside(namespace, func() error { return configurePod(addr) }); err != nil {
		return fmt.Errorf("in the pod: %w", err)
	}
	// The route names no source address, or the kernel would drop it whenever that address lapsed.
	return netlink.RouteReplace(&netlink.Route{
		LinkIndex: link.Attrs().Index, Dst: single(addr), Scope: netlink.SCOPE_LINK, Protocol: hostnet.RouteProtocol,
	})
}

func configurePod(addr netip.Addr) error {
	link, err := netlink.LinkByName(podInterface)
	if err != nil {
		return err
	}
	index := link.Attrs().Index
	return errors.Join(
		netlink.LinkSetUp(loopback),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: single(addr)}),
		netlink.LinkSetUp(link),
		netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway.AsSlice(), HardwareAddr: hostMAC, State: netlink.NUD_PERMANENT}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index, Dst: single(gateway), Scope: netlink.SCOPE_LINK}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway.AsSlice()}),
	)
}

func remove(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !isNotFound(err) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("removing link %s: %w", name, err)
	}
	return nil
}

func single(addr netip.Addr) *net.IPNet { return hostnet.IPNet(netip.PrefixFrom(addr, 32)) }
