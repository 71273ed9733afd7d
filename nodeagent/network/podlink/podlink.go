// Package podlink owns the pods' links and addresses. Each pod has a veth pair and the host routes one
// address to it. There is no bridge and no file: a link's name says whose it is, and its route is the lease.
package podlink

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/internal/hostnet"
)

// Prefix starts the name of the host's end of each pod's link.
const Prefix = "wpod"

var namePattern = regexp.MustCompile("^" + Prefix + "[0-9a-f]{11}$")

// Name returns the name of a pod's link on the host.
func Name(uid types.UID) string {
	sum := sha256.Sum256([]byte(uid))
	return Prefix + hex.EncodeToString(sum[:])[:11]
}

// Links are the pod links of this host. Calls for different links may be concurrent.
type Links struct {
	nodeIP netip.Addr

	mu     sync.Mutex
	leases map[string]lease
	// last is the address that was given last. After a restart it is a guess, since links are made concurrently.
	last  netip.Addr
	freed map[netip.Addr]time.Time
}

type lease struct {
	addr netip.Addr // not valid if an earlier agent died while making the link
	// inherited is set until this agent attaches the pod, and wiring while it does.
	inherited, wiring bool
}

// Load reads the existing links from the kernel.
func Load(nodeIP netip.Addr) (*Links, error) {
	links, err := hostnet.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	routes, err := hostnet.Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Protocol: hostnet.RouteProtocol}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	routed := map[int]netip.Addr{}
	for _, route := range routes {
		routed[route.LinkIndex] = hostnet.Prefix(route.Dst).Addr()
	}
	l := &Links{nodeIP: nodeIP, leases: map[string]lease{}, freed: map[netip.Addr]time.Time{}}
	newest := 0
	for _, link := range links {
		name, index := link.Attrs().Name, link.Attrs().Index
		if link.Type() != "veth" || !namePattern.MatchString(name) {
			continue
		}
		l.leases[name] = lease{addr: routed[index], inherited: true}
		if index > newest && routed[index].IsValid() {
			newest, l.last = index, routed[index]
		}
	}
	return l, nil
}

// Attach gives the namespace at path an eth0 with an address in podCIDR, unless it has one by this link.
// A link that leads elsewhere is replaced and keeps its address.
func (l *Links) Attach(name, path string, podCIDR netip.Prefix) (netip.Addr, error) {
	namespace, err := openNamespace(path)
	if err != nil {
		return netip.Addr{}, err
	}
	defer namespace.Close()
	addr, err := l.reserve(name, podCIDR)
	if err != nil {
		return netip.Addr{}, err
	}
	err = wire(name, namespace, addr, l.nodeIP)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.leases[name] = lease{addr: addr}
	if err != nil {
		return netip.Addr{}, err
	}
	return addr, nil
}

func (l *Links) reserve(name string, podCIDR netip.Prefix) (netip.Addr, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	addr := l.leases[name].addr
	if !addr.IsValid() {
		if addr = l.nextFree(podCIDR); !addr.IsValid() {
			// A link vanishes with its namespace, whether or not anyone detaches the pod.
			for name, held := range l.leases {
				if !held.wiring && isGone(name) {
					l.release(name)
				}
			}
			addr = l.nextFree(podCIDR)
		}
		if !addr.IsValid() {
			return addr, fmt.Errorf("every address in this node's pod range %s is in use", podCIDR)
		}
		l.last = addr
	}
	l.leases[name] = lease{addr: addr, wiring: true}
	return addr, nil
}

// nextFree returns the address that has rested longest, since others may still remember its last pod. Among those
// that this agent has never freed, it goes round the range. It leaves out the first and last address, and the second,
// which is kept for the node.
func (l *Links) nextFree(podCIDR netip.Prefix) netip.Addr {
	taken := map[netip.Addr]bool{}
	for _, held := range l.leases {
		taken[held.addr] = true
	}
	var best netip.Addr
	for addr := podCIDR.Masked().Addr().Next().Next(); podCIDR.Contains(addr.Next()); addr = addr.Next() {
		if taken[addr] {
			continue
		}
		order, comesRoundFirst := l.freed[addr].Compare(l.freed[best]), l.last.Less(addr) && !l.last.Less(best)
		if !best.IsValid() || order < 0 || (order == 0 && comesRoundFirst) {
			best = addr
		}
	}
	return best
}

func (l *Links) release(name string) {
	if addr := l.leases[name].addr; addr.IsValid() {
		l.freed[addr] = time.Now()
	}
	delete(l.leases, name)
}

// Detach removes a link and frees its address.
func (l *Links) Detach(name string) error {
	if err := remove(name); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.release(name)
	return nil
}

// Address returns the address behind a link that exists.
func (l *Links) Address(name string) (netip.Addr, bool) {
	l.mu.Lock()
	held := l.leases[name]
	l.mu.Unlock()
	if !held.addr.IsValid() || isGone(name) {
		return netip.Addr{}, false
	}
	return held.addr, true
}

// Leases returns the address of each link that has one.
func (l *Links) Leases() map[string]netip.Addr {
	l.mu.Lock()
	defer l.mu.Unlock()
	addrs := map[string]netip.Addr{}
	for name, held := range l.leases {
		if held.addr.IsValid() {
			addrs[name] = held.addr
		}
	}
	return addrs
}

// Inherited returns the links that an earlier agent made and that this one has not attached.
func (l *Links) Inherited() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(l.leases)), func(name string) bool { return !l.leases[name].inherited })
}

func isGone(name string) bool {
	_, err := netlink.LinkByName(name)
	return isNotFound(err)
}

func isNotFound(err error) bool { return errors.As(err, new(netlink.LinkNotFoundError)) }
