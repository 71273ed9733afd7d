package peers

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
)

// TunnelLink is the name of the VXLAN link.
const TunnelLink = hostnet.TunnelLink

const (
	tunnelID       = 87
	tunnelOverhead = 50
)

// A node's end of the tunnel follows from its pod range. So nodes have nothing to tell each other, and
// a link that is made again is the same.
func (p Peer) tunnelAddr() netip.Addr { return p.PodCIDR.Addr().Next() }

func (p Peer) tunnelMAC() net.HardwareAddr {
	return append(net.HardwareAddr{0x02, tunnelID}, p.tunnelAddr().AsSlice()...)
}

// ensureTunnel makes the tunnel reach exactly the given peers, and returns the routes through it.
func ensureTunnel(self Peer, uplink netlink.LinkAttrs, far []Peer) ([]netlink.Route, error) {
	want := &netlink.Vxlan{
		Name: TunnelLink, MTU: uplink.MTU - tunnelOverhead, HardwareAddr: self.tunnelMAC(), TxQLen: -1,
		VxlanId: tunnelID, Port: cluster.OverlayPort, SrcAddr: self.Addr.AsSlice(),
	}
	link, _ := netlink.LinkByName(TunnelLink) // If it cannot be read, adding it says why.
	have, _ := link.(*netlink.Vxlan)
	if have != nil && (len(far) == 0 || have.MTU != want.MTU || !have.SrcAddr.Equal(want.SrcAddr) || !bytes.Equal(have.HardwareAddr, want.HardwareAddr)) {
		if err := netlink.LinkDel(have); err != nil {
			return nil, fmt.Errorf("removing the link %s: %w", TunnelLink, err)
		}
		have = nil
	}
	if len(far) == 0 {
		return nil, nil
	}
	if have == nil {
		if err := netlink.LinkAdd(want); err != nil {
			return nil, fmt.Errorf("adding the VXLAN link %s: %w", TunnelLink, err)
		}
		have = want
	}
	own := &netlink.Addr{IPNet: hostnet.IPNet(netip.PrefixFrom(self.tunnelAddr(), 32))}
	if err := netlink.AddrAdd(have, own); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("addressing %s: %w", TunnelLink, err)
	}
	if err := errors.Join(checksumInSoftware(TunnelLink), netlink.LinkSetUp(have), setNeighbours(have.Index, far)); err != nil {
		return nil, fmt.Errorf("setting up %s on UDP port %d: %w", TunnelLink, cluster.OverlayPort, err)
	}
	var routes []netlink.Route
	for _, peer := range far {
		routes = append(routes, netlink.Route{
			LinkIndex: have.Index, Dst: hostnet.IPNet(peer.PodCIDR), Gw: peer.tunnelAddr().AsSlice(), Src: self.tunnelAddr().AsSlice(), Flags: unix.RTNH_F_ONLINK,
		})
	}
	return routes, nil
}

// setNeighbours tells the kernel each peer's MAC, and behind which host that lies, so it never has to ask.
func setNeighbours(link int, far []Peer) error {
	for family, addrOf := range map[int]func(Peer) netip.Addr{unix.AF_INET: Peer.tunnelAddr, unix.AF_BRIDGE: func(p Peer) netip.Addr { return p.Addr }} {
		have, err := hostnet.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(link, family) })
		if err != nil {
			return err
		}
		missing := map[string]Peer{}
		for _, peer := range far {
			missing[peer.tunnelMAC().String()] = peer
		}
		for _, entry := range have {
			if peer, wanted := missing[entry.HardwareAddr.String()]; wanted && hostnet.Addr(entry.IP) == addrOf(peer) {
				delete(missing, entry.HardwareAddr.String())
			} else if err := netlink.NeighDel(&entry); err != nil {
				return err
			}
		}
		for _, peer := range missing {
			entry := &netlink.Neigh{LinkIndex: link, Family: family, State: netlink.NUD_PERMANENT, IP: addrOf(peer).AsSlice(), HardwareAddr: peer.tunnelMAC()}
			if family == unix.AF_BRIDGE {
				entry.Flags = netlink.NTF_SELF
			}
			if err := netlink.NeighSet(entry); err != nil {
				return err
			}
		}
	}
	return nil
}

// checksumInSoftware turns off transmit checksum offload. Several drivers, virtual ones above all, get it
// wrong for packets that were translated and then encapsulated, and the other node drops those.
func checksumInSoftware(link string) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	// These are struct ethtool_value and struct ifreq.
	off := struct{ command, value uint32 }{command: unix.ETHTOOL_STXCSUM}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&off)}
	copy(request.name[:], link)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return fmt.Errorf("turning off checksum offload: %w", errno)
	}
	return nil
}
