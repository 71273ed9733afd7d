package proxy

import (
	"errors"
	"fmt"
	"maps"
	"os"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
)

// claims gives each frontend to the first owner that asks. One on the host's own addresses is also bound,
// which shows that no program has the port and tells any that comes later that it is taken.
type claims struct {
	network cluster.Network
	held    map[frontend]claim
	// freed is set when a frontend is given up, which another owner may be waiting for.
	freed bool
}

type claim struct {
	owner  owner
	socket *os.File // nil if there is nothing to bind
	relay  *relay   // nil unless the frontend is a host port that covers loopback
}

// take returns the ports with only those frontends that the owner now holds, and why it lacks the rest.
func (c *claims) take(o owner, old, want []port) (granted []port, refusals []error) {
	wanted := map[frontend]bool{}
	for _, p := range want {
		for f := range p.Frontends {
			wanted[f] = true
		}
	}
	for _, p := range old {
		for f := range p.Frontends {
			if !wanted[f] {
				c.release(f)
				c.freed = true
			}
		}
	}
	for _, p := range want {
		p.Frontends = maps.Clone(p.Frontends)
		for f, d := range p.Frontends {
			err := c.acquire(o, f, d)
			if err == nil && servesLoopback(f, d) {
				err = c.relayTo(f, p.Endpoints[0].Addr)
			}
			if err != nil {
				refusals = append(refusals, err)
				delete(p.Frontends, f)
			}
		}
		granted = append(granted, p)
	}
	return granted, refusals
}

func (c *claims) acquire(o owner, f frontend, d door) error {
	if addr := f.Addr.Addr(); d != clusterIP && (c.network.ServiceCIDR.Contains(addr) || c.network.PodCIDR.Contains(addr)) {
		return fmt.Errorf("%s is inside the cluster's own address ranges", f)
	}
	if d != clusterIP && f.Protocol == corev1.ProtocolUDP && f.Addr.Port() == cluster.OverlayPort {
		return fmt.Errorf("%s is kept for the tunnel between nodes", f)
	}
	if held, ok := c.held[f]; ok {
		if held.owner != o {
			return fmt.Errorf("%s is in use by %s", f, held.owner)
		}
		return nil
	}
	var socket *os.File
	if d != clusterIP && f.Protocol != corev1.ProtocolSCTP {
		var err error
		switch socket, err = bind(f); {
		case errors.Is(err, unix.EADDRNOTAVAIL) && d == hostPort:
			// Or a pod could capture what the node sends to any address.
			return fmt.Errorf("hostIP %s is not an address of this node", f.Addr.Addr())
		case errors.Is(err, unix.EADDRNOTAVAIL):
		case errors.Is(err, unix.EADDRINUSE):
			return fmt.Errorf("%s is already in use on the host", f)
		case err != nil:
			return fmt.Errorf("reserving %s: %w", f, err)
		}
	}
	c.held[f] = claim{owner: o, socket: socket}
	return nil
}

func (c *claims) release(f frontend) {
	if relay := c.held[f].relay; relay != nil {
		relay.close()
	}
	if socket := c.held[f].socket; socket != nil {
		_ = socket.Close()
	}
	delete(c.held, f)
}

// bind reserves a port without listening on it.
func bind(f frontend) (*os.File, error) {
	kind, reuse := unix.SOCK_DGRAM, 0
	if f.Protocol == corev1.ProtocolTCP {
		// For TCP this overlooks closed connections that linger, but not a listener.
		kind, reuse = unix.SOCK_STREAM, 1
	}
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, reuse),
		unix.Bind(fd, &unix.SockaddrInet4{Addr: f.Addr.Addr().As4(), Port: int(f.Addr.Port())}),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0),
	)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), f.String()), nil
}
