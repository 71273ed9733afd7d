package proxy

import (
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

func TestTheRelayAnswersEveryUDPClientFromTheAddressItAsked(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	pod, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	defer pod.Close()
	socket, err := bind(frontend{corev1.ProtocolUDP, netip.AddrPortFrom(anyAddress, 0)})
	must(err)
	defer socket.Close()
	bound, err := unix.Getsockname(int(socket.Fd()))
	must(err)
	r, err := startRelay(socket, corev1.ProtocolUDP, pod.LocalAddr().(*net.UDPAddr).AddrPort())
	must(err)
	defer r.close()

	deadline, datagram := time.Now().Add(20*time.Second), make([]byte, 16)
	must(pod.SetDeadline(deadline))
	for i := range 2 * mostFlows {
		client, err := net.Dial("udp4", fmt.Sprintf("127.0.%d.1:%d", i%2, bound.(*unix.SockaddrInet4).Port))
		must(err)
		// It stays open, so that no later client gets its port.
		t.Cleanup(func() { _ = client.Close() })
		must(client.SetDeadline(deadline))
		_, err = fmt.Fprint(client, i)
		must(err)
		n, from, err := pod.ReadFrom(datagram)
		must(err)
		_, err = pod.WriteTo(datagram[:n], from)
		must(err)
		if n, err = client.Read(datagram); err != nil || string(datagram[:n]) != fmt.Sprint(i) {
			t.Fatalf("client %d got %q, %v", i, datagram[:n], err)
		}
	}
}
