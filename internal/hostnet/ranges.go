package hostnet

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// TunnelLink is the name of Wherry's VXLAN link.
const TunnelLink = "wherry-vxlan"

const dockerConfig = "/etc/docker/daemon.json"

// A claim is a range that something else on the host uses.
type claim struct {
	prefix netip.Prefix
	by     string
}

// ChooseRanges returns a /16 for pods and another for Services that overlap none of the host's routes
// and addresses, and none of the pools from which Docker makes networks.
func ChooseRanges() (pod, service netip.Prefix, err error) {
	claims, err := hostClaims()
	if err != nil {
		return pod, service, err
	}
	return choose(append(claims, dockerPools(dockerConfig)...))
}

// CheckRange says why the cluster cannot take a range. Docker's networks count, by their routes, but its
// unused pools do not: Docker skips a range that the host routes. Wherry's own routes do not count.
func CheckRange(prefix netip.Prefix) error {
	if !prefix.Addr().Is4() {
		return fmt.Errorf("the range %s is not IPv4, and IPv6 is not supported", prefix)
	}
	claims, err := hostClaims()
	if err != nil {
		return err
	}
	return check(prefix, claims)
}

var reserved = []claim{
	{netip.MustParsePrefix("0.0.0.0/8"), "the reserved range"},
	{netip.MustParsePrefix("127.0.0.0/8"), "the loopback range"},
	{netip.MustParsePrefix("169.254.0.0/16"), "the link-local range"},
	{netip.MustParsePrefix("224.0.0.0/3"), "the multicast and reserved range"},
}

func check(prefix netip.Prefix, claims []claim) error {
	for _, c := range slices.Concat(reserved, claims) {
		if c.prefix.Overlaps(prefix) {
			return fmt.Errorf("the range %s overlaps %s %s: choose another", prefix, c.by, c.prefix)
		}
	}
	return nil
}

// candidates lists /16s in order of preference. Past the private ranges come the shared address space
// and the benchmarking range, neither of which the internet routes.
func candidates() []netip.Prefix {
	var all []netip.Prefix
	for _, span := range []struct{ first, from, to byte }{
		{10, 52, 255}, {172, 16, 31}, {100, 80, 99}, {198, 18, 19}, {10, 0, 51},
	} {
		for second := int(span.from); second <= int(span.to); second++ {
			all = append(all, netip.PrefixFrom(netip.AddrFrom4([4]byte{span.first, byte(second)}), 16))
		}
	}
	return all
}

func choose(claims []claim) (pod, service netip.Prefix, err error) {
	free := slices.DeleteFunc(candidates(), func(p netip.Prefix) bool { return check(p, claims) != nil })
	if len(free) < 2 {
		return pod, service, errors.New("this host's routes leave no two private /16 ranges free: give smaller ones with --pod-cidr and --service-cidr")
	}
	return free[0], free[1], nil
}

func hostClaims() ([]claim, error) {
	addrs, err := addresses()
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	routes, err := Dump(func() ([]netlink.Route, error) {
		// All tables count: VPNs often keep their routes out of the main one.
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	// The tunnel has an address of the pod range, for which the kernel makes a route of its own.
	if tunnel, err := net.InterfaceByName(TunnelLink); err == nil {
		addrs = slices.DeleteFunc(addrs, func(a netlink.Addr) bool { return a.LinkIndex == tunnel.Index })
		routes = slices.DeleteFunc(routes, func(r netlink.Route) bool { return r.LinkIndex == tunnel.Index })
	}
	var claims []claim
	for _, a := range addrs {
		claims = append(claims, claim{Prefix(a.IPNet), "the network of " + linkName(a.LinkIndex) + ","})
	}
	for _, r := range routes {
		// A VPN spells its default route as two or a few very wide ones.
		if dst := Prefix(r.Dst); dst.Bits() >= 8 && r.Protocol != RouteProtocol {
			claims = append(claims, claim{dst, "the host's route to"})
		}
		if r.Gw != nil && r.Protocol != RouteProtocol {
			claims = append(claims, claim{netip.PrefixFrom(Addr(r.Gw), 32), "the host's gateway"})
		}
	}
	return claims, nil
}

func linkName(index int) string {
	if link, err := net.InterfaceByIndex(index); err == nil {
		return link.Name
	}
	return fmt.Sprintf("link %d", index)
}

// dockerPools returns Docker's built-in pools and those in its configuration file. A file that is
// missing or that Docker itself would refuse adds none.
func dockerPools(configFile string) []claim {
	pools := []string{"172.17.0.0/16", "172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13", "192.168.0.0/16"}
	var config struct {
		BridgeIP string `json:"bip"`
		Pools    []struct {
			Base string `json:"base"`
		} `json:"default-address-pools"`
	}
	if text, err := os.ReadFile(configFile); err == nil && json.Unmarshal(text, &config) == nil {
		pools = append(pools, config.BridgeIP)
		for _, pool := range config.Pools {
			pools = append(pools, pool.Base)
		}
	}
	var claims []claim
	for _, pool := range pools {
		if prefix, err := netip.ParsePrefix(pool); err == nil {
			claims = append(claims, claim{prefix.Masked(), "Docker's address pool"})
		}
	}
	return claims
}
