package network_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/internal/hostnet/netnstest"
	"wherry.dev/wherry/nodeagent/network"
)

func TestPodsReachEachOtherTheHostAndTheOutside(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	a, b := w.pod("a"), w.pod("b")
	w.serve(host, "host", ":8080")
	w.serve(w.outside, "outside", ":8080")

	w.expect(a.Namespace, b.ip+":8080", "b sees "+a.ip)
	w.expect(a.Namespace, nodeIP+":8080", "host sees "+a.ip)
	w.expect(host, a.ip+":8080", "a sees "+nodeIP)
	w.expect(a.Namespace, outsideIP+":8080", "outside sees "+nodeIP)
	if link := a.Run(t, "ip link show eth0"); !strings.Contains(link, "mtu 1400") {
		t.Errorf("the pod's link lacks the host's MTU of 1400: %s", link)
	}

	// More tries than the kernel would send ICMP errors for, at a port on which the host listens.
	for range 20 {
		for _, from := range []netnstest.Namespace{host, a.Namespace} {
			for _, unused := range []string{"10.52.0.200:8080", "10.52.7.7:8080", "10.53.7.7:8080", "10.53.0.10:8080"} {
				if got := ask(from, unused, patience); got != refused {
					t.Fatalf("the unused address %s: got %q, want it refused", unused, got)
				}
			}
		}
	}
}

func TestNeitherPodsNorNeighboursPassTheGuard(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	// Without the kernel's own filter, only our rules stand in the way.
	host.Run(t, "for f in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$f; done")
	w.start()
	a, b := w.pod("a"), w.pod("b")
	w.service("b", "10.53.0.20", 0)
	w.endpoints("b", ready(b.ip))
	w.expect(a.Namespace, "10.53.0.20:80", "b sees")

	var sink net.PacketConn
	b.Do(t, func() (err error) { sink, err = net.ListenPacket("udp4", ":9000"); return err })
	defer sink.Close()
	a.Run(t, "ip addr add 10.52.0.99/32 dev eth0")
	for _, source := range []string{"10.52.0.99", a.ip} {
		a.Do(t, func() error {
			conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: net.ParseIP(source)}, &net.UDPAddr{IP: net.ParseIP(b.ip), Port: 9000})
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Write([]byte("x"))
			return err
		})
	}
	w.must(sink.SetDeadline(time.Now().Add(patience)))
	if _, from, err := sink.ReadFrom(make([]byte, 1)); err != nil || !strings.HasPrefix(from.String(), a.ip+":") {
		t.Errorf("the first datagram came from %v (%v), want the pod's own address", from, err)
	}

	w.outside.Run(t, "ip route add 10.52.0.0/15 via "+nodeIP)
	for _, target := range []string{b.ip + ":8080", "10.53.0.20:80", "10.53.0.10:53", "10.53.0.10:553"} {
		if got := ask(w.outside, target, 200*time.Millisecond); got != silence {
			t.Errorf("a neighbour that routes to %s got %q", target, got)
		}
	}
}

func TestAttachIsIdempotentConcurrentAndAdopts(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	pods := make([]network.Pod, 20)
	addrs := make([][2]netip.Addr, len(pods))
	for i := range pods {
		pods[i] = network.Pod{UID: types.UID(fmt.Sprint(i)), NetNS: netnstest.New(t).Path()}
	}
	began := time.Now()
	var wg sync.WaitGroup
	for i := range 2 * len(pods) {
		wg.Go(func() {
			var err error
			if addrs[i/2][i%2], err = w.agent.Attach(t.Context(), pods[i/2]); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	t.Logf("attached %d pods in %v", len(pods), time.Since(began))
	links := host.Run(t, "ip -o link | cut -d' ' -f1,2")

	w.restart()
	seen := map[netip.Addr]bool{}
	for i, p := range pods {
		adopted, _ := w.agent.Address(p.UID)
		again, err := w.agent.Attach(t.Context(), p)
		if want := addrs[i][0]; seen[want] || addrs[i][1] != want || adopted != want || again != want {
			t.Errorf("pod %d got %v, then %v and %v (%v); want one address of its own", i, addrs[i], adopted, again, err)
		}
		seen[adopted] = true
	}
	if now := host.Run(t, "ip -o link | cut -d' ' -f1,2"); now != links {
		t.Errorf("adoption changed the links from\n%s\nto\n%s", links, now)
	}

	if moved := w.pod("0"); moved.ip != addrs[0][0].String() {
		t.Errorf("a new sandbox got %s, want the pod's address %s", moved.ip, addrs[0][0])
	}
	w.expect(host, addrs[0][0].String()+":8080", "0 sees")
	w.must(w.agent.Detach("0"))
	w.must(w.agent.Detach("0"))
	if fresh := w.pod("fresh"); seen[netip.MustParseAddr(fresh.ip)] {
		t.Errorf("the address %s was reused at once", fresh.ip)
	}
	if _, err := w.agent.Attach(t.Context(), network.Pod{UID: "host", NetNS: host.Path()}); err == nil {
		t.Error("the host's own namespace was attached")
	}
}

func TestCrashesLeakNoAddress(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.podCIDR = "10.52.0.0/28"
	w.start()
	keeper := w.pod("keeper")
	leases := func() int { return strings.Count(host.Run(t, "ip route"), "dev wpod") }
	for round := range 50 {
		ns := netnstest.New(t)
		if round%5 == 0 {
			ns.Run(t, "ip link add eth0 type bridge")
		}
		_, err := w.agent.Attach(t.Context(), network.Pod{UID: types.UID(fmt.Sprint(round)), NetNS: ns.Path()})
		if (err != nil) != (round%5 == 0) {
			t.Fatalf("round %d: Attach returned %v", round, err)
		}
		if round < 25 {
			// The sandbox dies or fails, and no one detaches it.
			ns.Close()
			w.eventually("the dead sandbox's link goes", func() bool { return leases() == 1 })
		} else if round%4 == 1 {
			// The agent dies, and its successor knows only one pod.
			w.restart()
			w.must(w.agent.Prune([]types.UID{"keeper"}))
		}
	}
	if got := leases(); got != 1 {
		t.Errorf("%d leases for one live sandbox", got)
	}
	w.expect(host, keeper.ip+":8080", "keeper sees")
	for i := range 12 {
		w.pod(fmt.Sprint("filler", i))
	}
	if _, err := w.agent.Attach(t.Context(), network.Pod{UID: "extra", NetNS: netnstest.New(t).Path()}); err == nil || !strings.Contains(err.Error(), "10.52.0.0/28") {
		t.Errorf("a full range gave %v, want an error that names it", err)
	}
}

func TestHostPorts(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	w.serve(host, "host", ":2222")
	a := w.pod("a",
		network.HostPort{HostPort: 80, ContainerPort: 8080},
		network.HostPort{Protocol: corev1.ProtocolUDP, HostIP: netip.MustParseAddr(nodeIP), HostPort: 81, ContainerPort: 8080})
	if got, want := ask(w.outside, nodeIP+":80", patience), "a sees "+outsideIP; got != want {
		t.Errorf("as soon as Attach returned: got %q, want %q", got, want)
	}
	w.restart()
	w.expect(w.outside, "udp "+nodeIP+":81", "a sees "+outsideIP)
	w.expect(host, nodeIP+":80", "a sees")
	w.expect(a.Namespace, nodeIP+":80", "a sees")

	other := netnstest.New(t)
	for want, port := range map[string]network.HostPort{
		"in use on the host":          {HostPort: 2222},
		"in use by a pod":             {HostPort: 80},
		"SCTP on loopback":            {Protocol: corev1.ProtocolSCTP, HostPort: 82, HostIP: netip.MustParseAddr("127.0.0.1")},
		"not an address of this node": {HostPort: 82, HostIP: netip.MustParseAddr(outsideIP)},
	} {
		port.ContainerPort = 8080
		_, err := w.agent.Attach(t.Context(), network.Pod{UID: "b", NetNS: other.Path(), HostPorts: []network.HostPort{port}})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want an error with %q", port, err, want)
		}
	}
	w.expect(w.outside, nodeIP+":2222", "host sees")

	w.must(w.agent.Detach("a"))
	w.pod("c", network.HostPort{HostPort: 80, ContainerPort: 8080})
	w.expect(w.outside, nodeIP+":80", "c sees")
}
