package network_test

import (
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/network"
)

func TestHostPortsServeLoopback(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	loopback := netip.MustParseAddr("127.0.0.1")
	ports := []network.HostPort{
		{HostPort: 80, ContainerPort: 8080},
		{HostIP: loopback, HostPort: 81, ContainerPort: 8080},
		{Protocol: corev1.ProtocolUDP, HostIP: loopback, HostPort: 81, ContainerPort: 8080},
	}
	check := func(pod string) {
		t.Helper()
		for _, target := range []string{"127.0.0.1:80", "127.0.0.1:81", "udp 127.0.0.1:81"} {
			w.expect(host, target, pod+" sees")
		}
		w.expect(w.outside, nodeIP+":80", pod+" sees "+outsideIP)
		w.expect(w.outside, nodeIP+":81", refused)
	}
	w.pod("a", ports...)
	check("a")
	w.restart()
	check("a")
	w.must(w.agent.Detach("a"))
	w.expect(host, "127.0.0.1:81", refused)
	w.pod("b", ports...)
	check("b")
}
