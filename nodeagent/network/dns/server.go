// Package dns is the cluster's DNS server. It answers for Services and pods as the Kubernetes DNS
// specification lays down, and forwards other names to the host's resolvers.
package dns

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/network/catalog"
)

// The server leaves port 53 to the host's own resolver, which often binds every address; the proxy leads
// queries to it. It takes a port that needs root, so that no user can answer for it while it is down.
const firstPort, lastPort = 553, 583

const maxConnections = 512

// Server holds a UDP and a TCP socket on the cluster's DNS address.
type Server struct {
	responder responder
	addr      netip.AddrPort
	udp       net.PacketConn
	tcp       net.Listener
}

// Listen opens the sockets. The DNS address must be local. namespaceAt returns that of the pod with an address, or "".
func Listen(network cluster.Network, services *catalog.Catalog, namespaceAt func(netip.Addr) string) (*Server, error) {
	s := &Server{responder: responder{
		zone:     zone{origin: dns.CanonicalName(cmp.Or(network.Domain, cluster.DefaultDomain)), network: network, catalog: services, namespaceAt: namespaceAt},
		upstream: &forwarder{servers: func() []netip.AddrPort { return hostServers(HostFile, network.DNSAddr()) }},
	}}
	for port := uint16(firstPort); ; port++ {
		err := s.listen(netip.AddrPortFrom(network.DNSAddr(), port))
		if err == nil {
			return s, nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) || port == lastPort {
			return nil, fmt.Errorf("opening cluster DNS: %w", err)
		}
	}
}

func (s *Server) listen(addr netip.AddrPort) (err error) {
	s.addr = addr
	if s.udp, err = net.ListenPacket("udp4", addr.String()); err != nil {
		return err
	}
	if s.tcp, err = net.Listen("tcp4", addr.String()); err != nil {
		return errors.Join(err, s.udp.Close())
	}
	return nil
}

// Addr is where the server listens.
func (s *Server) Addr() netip.AddrPort { return s.addr }

// Serve answers until ctx ends or a socket fails, and closes both.
func (s *Server) Serve(ctx context.Context) error {
	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var wg sync.WaitGroup
	for network, server := range map[string]*dns.Server{
		// On UDP the timeout only makes the library wake and read again, by default every 2 s.
		"udp": {PacketConn: s.udp, UDPSize: udpSize, ReadTimeout: time.Hour},
		"tcp": {Listener: netutil.LimitListener(impatientListener{s.tcp}, maxConnections)},
	} {
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			_ = w.WriteMsg(s.responder.to(w.RemoteAddr()).respond(serving, query, network))
		})
		// A server cannot be shut down before it has started.
		server.NotifyStartedFunc = func() {
			wg.Go(func() {
				<-serving.Done()
				_ = server.Shutdown()
			})
		}
		wg.Go(func() { stop(server.ActivateAndServe()) })
	}
	wg.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("serving cluster DNS: %w", context.Cause(serving))
}

// An impatientListener gives writes a deadline, which the library does not. A client that takes no
// answers would otherwise keep its connection, and hold up the agent's exit.
type impatientListener struct{ net.Listener }

func (l impatientListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return impatientConn{conn}, nil
}

type impatientConn struct{ net.Conn }

func (c impatientConn) Write(b []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(500 * time.Millisecond))
	n, err := c.Conn.Write(b)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}
