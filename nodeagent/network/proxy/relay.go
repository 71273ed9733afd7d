package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

const (
	relayDialTimeout = 5 * time.Second
	relayBuffer      = 1 << 20
	// relayPause keeps a lasting error, such as a lack of file descriptors, from making a busy loop.
	relayPause = 100 * time.Millisecond

	// A UDP client is forgotten when the pod has said nothing to it for flowIdle.
	flowIdle    = time.Minute
	mostFlows   = 512
	maxDatagram = 64 << 10
)

// A relay carries what the host sends to a host port on loopback. The kernel could do that only with
// route_localnet, which lets pods reach whatever listens on the host's loopback.
type relay struct {
	pod     atomic.Pointer[netip.AddrPort]
	stop    func()
	running sync.WaitGroup
}

// servesLoopback reports whether a frontend needs a relay.
func servesLoopback(f frontend, d door) bool {
	return d == hostPort && f.Protocol != corev1.ProtocolSCTP && (f.Addr.Addr() == anyAddress || f.Addr.Addr().IsLoopback())
}

// relayTo leads a frontend that is held to a pod. If it cannot, it releases the frontend.
func (c *claims) relayTo(f frontend, pod netip.AddrPort) (err error) {
	held := c.held[f]
	if held.relay != nil {
		held.relay.pod.Store(&pod)
	} else if held.relay, err = startRelay(held.socket, f.Protocol, pod); err != nil {
		c.release(f)
		return fmt.Errorf("serving %s on loopback: %w", f, err)
	}
	c.held[f] = held
	return nil
}

// startRelay serves on a socket that is bound. The caller still has to close it.
func startRelay(socket *os.File, protocol corev1.Protocol, pod netip.AddrPort) (*relay, error) {
	// A socket that only reserves a port has the least room that the kernel allows.
	if err := unix.SetsockoptInt(int(socket.Fd()), unix.SOL_SOCKET, unix.SO_RCVBUF, relayBuffer); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	r := &relay{stop: stop}
	r.pod.Store(&pod)
	start := r.startTCP
	if protocol == corev1.ProtocolUDP {
		start = r.startUDP
	}
	if err := start(ctx, socket); err != nil {
		stop()
		return nil, err
	}
	return r, nil
}

func (r *relay) close() {
	r.stop()
	r.running.Wait()
}

// closeWith closes c when ctx ends, or else when the returned function is called. That returns once c is closed.
func closeWith(ctx context.Context, c io.Closer) func() {
	closeOnce := sync.OnceValue(c.Close)
	forget := context.AfterFunc(ctx, func() { _ = closeOnce() })
	return func() {
		forget()
		_ = closeOnce()
	}
}

func (r *relay) dial(ctx context.Context, network string) (net.Conn, error) {
	return (&net.Dialer{Timeout: relayDialTimeout}).DialContext(ctx, network, r.pod.Load().String())
}

func (r *relay) startTCP(ctx context.Context, socket *os.File) error {
	// The option lets the next holder bind while connections of ours linger. A listener is exclusive anyway.
	fd := int(socket.Fd())
	if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Listen(fd, unix.SOMAXCONN)); err != nil {
		return err
	}
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}
	r.running.Go(func() {
		defer closeWith(ctx, listener)()
		for ctx.Err() == nil {
			if client, err := listener.Accept(); err == nil {
				r.running.Go(func() { r.carry(ctx, client.(*net.TCPConn)) })
			} else if ctx.Err() == nil {
				time.Sleep(relayPause)
			}
		}
	})
	return nil
}

func (r *relay) carry(ctx context.Context, client *net.TCPConn) {
	defer closeWith(ctx, client)()
	// Others get here only while the rules are missing, and must not pass for the host.
	if !client.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() {
		return
	}
	pod, err := r.dial(ctx, "tcp")
	if err != nil {
		_ = client.SetLinger(0) // A reset is the nearest thing to a refusal.
		return
	}
	defer closeWith(ctx, pod)()
	pour := func(to, from *net.TCPConn) {
		if _, err := io.Copy(to, from); err != nil {
			_ = to.Close()
		}
		_ = to.CloseWrite()
	}
	var sending sync.WaitGroup
	sending.Go(func() { pour(pod.(*net.TCPConn), client) })
	pour(client, pod.(*net.TCPConn))
	sending.Wait()
}

// A flow is one UDP client's way to the pod.
type flow struct {
	pod      net.Conn
	lastSent time.Time
}

func (r *relay) startUDP(ctx context.Context, socket *os.File) error {
	// Loopback has many addresses, and an answer must come from the one that was asked.
	if err := unix.SetsockoptInt(int(socket.Fd()), unix.IPPROTO_IP, unix.IP_PKTINFO, 1); err != nil {
		return err
	}
	conn, err := net.FilePacketConn(socket)
	if err != nil {
		return err
	}
	front := conn.(*net.UDPConn)
	r.running.Go(func() {
		defer closeWith(ctx, front)()
		var mu sync.Mutex
		flows := map[netip.AddrPort]*flow{}
		datagram, arrival := make([]byte, maxDatagram), make([]byte, unix.CmsgSpace(unix.SizeofInet4Pktinfo))
		for ctx.Err() == nil {
			n, arrivalBytes, _, client, err := front.ReadMsgUDPAddrPort(datagram, arrival)
			if err != nil || !client.Addr().IsLoopback() {
				continue
			}
			mu.Lock()
			if flows[client] == nil {
				makeRoom(flows)
				if pod, err := r.dial(ctx, "udp"); err == nil {
					f, source := &flow{pod: pod}, slices.Clone(arrival[:arrivalBytes])
					flows[client] = f
					r.running.Go(func() {
						defer closeWith(ctx, pod)()
						carryAnswers(front, source, client, pod)
						mu.Lock()
						defer mu.Unlock()
						if flows[client] == f {
							delete(flows, client)
						}
					})
				}
			}
			if f := flows[client]; f != nil {
				f.lastSent = time.Now()
				_, _ = f.pod.Write(datagram[:n]) // UDP may lose it.
			}
			mu.Unlock()
		}
	})
	return nil
}

// makeRoom ends the stalest flow if there are too many. A resolver takes a new port for each question, so turning
// new clients away instead would soon turn all away.
func makeRoom(flows map[netip.AddrPort]*flow) {
	if len(flows) < mostFlows {
		return
	}
	stalest := slices.MinFunc(slices.Collect(maps.Keys(flows)), func(a, b netip.AddrPort) int { return flows[a].lastSent.Compare(flows[b].lastSent) })
	_ = flows[stalest].pod.Close()
	delete(flows, stalest)
}

// carryAnswers is given the control message that names the address to answer from.
func carryAnswers(front *net.UDPConn, source []byte, client netip.AddrPort, pod net.Conn) {
	for datagram := make([]byte, maxDatagram); pod.SetReadDeadline(time.Now().Add(flowIdle)) == nil; {
		n, err := pod.Read(datagram)
		if err != nil {
			return
		}
		_, _, _ = front.WriteMsgUDPAddrPort(datagram[:n], source, client)
	}
}
