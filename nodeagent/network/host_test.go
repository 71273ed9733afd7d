package network_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/hostnet/netnstest"
	"wherry.dev/wherry/nodeagent/network"
)

var webHostPort = network.HostPort{HostPort: 8000, ContainerPort: 8080}

// beyond is a second network on the host, which the neighbour would reach if the host forwarded freely.
func (w *world) beyond() (address string) {
	ns := netnstest.New(w.T)
	host.Run(w.T, "ip link add eth1 up type veth peer name eth0 netns "+ns.Path()+"; ip addr add 203.0.113.1/24 dev eth1")
	ns.Run(w.T, "ip link set eth0 up; ip addr add 203.0.113.2/24 dev eth0; ip route add default via 203.0.113.1")
	w.outside.Run(w.T, "ip route add 203.0.113.0/24 via "+nodeIP)
	w.serve(ns, "beyond", ":8080")
	return "203.0.113.2:8080"
}

// traffic sets up every kind of traffic, and returns a check that it passes while unrelated forwarding does not.
func (w *world) traffic() (check func()) {
	beyond := w.beyond()
	a, b := w.pod("a", webHostPort), w.pod("b")
	w.serve(w.outside, "outside", ":8080")
	w.service("web", "10.53.0.20", 30080)
	w.endpoints("web", ready(a.ip))
	return func() {
		w.Helper()
		w.expect(b.Namespace, a.ip+":8080", "a sees")
		w.expect(b.Namespace, "10.53.0.20:80", "a sees")
		w.expect(b.Namespace, outsideIP+":8080", "outside sees "+nodeIP)
		w.expect(b.Namespace, beyond, "beyond sees")
		w.expect(w.outside, nodeIP+":30080", "a sees")
		w.expect(w.outside, nodeIP+":8000", "a sees")
		w.expectAddress(b.Namespace, "udp", "web.default.svc.cluster.local.", "10.53.0.20")
		if got := ask(w.outside, beyond, 200*time.Millisecond); got != silence {
			w.Errorf("unrelated forwarding got %q", got)
		}
	}
}

func TestTrafficPassesDropPolicyOfIptablesNft(t *testing.T)    { testDropPolicy(t, "iptables-nft") }
func TestTrafficPassesDropPolicyOfIptablesLegacy(t *testing.T) { testDropPolicy(t, "iptables-legacy") }

func testDropPolicy(t *testing.T, iptables string) {
	w := newWorld(t, iptables)
	if w == nil {
		return
	}
	if output, err := exec.Command(iptables, "-w", "-P", "FORWARD", "DROP").CombinedOutput(); err != nil {
		t.Skipf("this kernel cannot run %s: %s", iptables, output)
	}
	host.Run(t, iptables+" -w -P INPUT DROP; echo 1 >/proc/sys/net/ipv4/ip_forward")
	w.start()
	w.traffic()()

	// With a counter on it, a rule shows whether it has been written again.
	counted := func() string { return host.Run(t, iptables+" -w -v -S WHERRY-INPUT; "+iptables+" -w -S FORWARD") }
	before := counted()
	w.restart()
	if after := counted(); after != before {
		t.Errorf("a restart changed the rules from\n%s\nto\n%s", before, after)
	}
}

func TestRulesAndGuardComeBackAfterAFlush(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	if !strings.Contains(host.Run(t, "iptables --version"), "nf_tables") {
		t.Skip("this test needs iptables in its nftables flavour")
	}
	w.start()
	check := w.traffic()
	check()
	// The next agent must know that forwarding is on only because of the first.
	w.restart()
	for _, damage := range []string{
		"nft flush ruleset",
		"nft flush chain ip wherry services",
		"nft flush map ip wherry node-ports",
		"iptables -F",
		"ip addr flush dev eth0; ip addr add " + nodeIP + "/24 dev eth0; ip route add default via " + outsideIP,
	} {
		host.Run(t, damage)
		began := time.Now()
		w.eventually("the rules are back after "+damage, func() bool {
			return strings.HasPrefix(ask(w.outside, nodeIP+":30080", 100*time.Millisecond), "a sees") &&
				strings.Contains(host.Run(t, "ip route"), "10.53.0.0/16")
		})
		t.Logf("mended in %v: %s", time.Since(began), damage)
		check()
	}
}

func TestNftReadsOurTableAndForeignOnesAreLeftAlone(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	host.Run(t, `nft 'table ip theirs { map m { typeof ip saddr . tcp dport : meta mark; flags interval; }; chain services { tcp dport { 1, 2 } counter; }; }'
		nft 'table ip wherry { set addresses { type ether_addr; }; chain prerouting { type filter hook input priority 7; }; }'`)
	theirs := host.Run(t, "nft list table ip theirs")
	w.start()
	a, b := w.pod("a", webHostPort), w.pod("b")
	w.endpoints("web", ready(a.ip), elsewhere(b.ip))
	w.service("web", "10.53.0.20", 30080, sticky, func(s *corev1.Service) {
		s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, []string{"192.0.2.0/25"}
		s.Spec.ExternalTrafficPolicy, s.Spec.Ports = corev1.ServiceExternalTrafficPolicyLocal, s.Spec.Ports[:1]
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.2"}}
	})
	w.expect(w.outside, nodeIP+":30080", "a sees")

	host.Run(t, "nft list ruleset; nft --json list ruleset")
	if now := host.Run(t, "nft list table ip theirs"); now != theirs {
		t.Errorf("a foreign table changed from\n%s\nto\n%s", theirs, now)
	}
	// Administrators save the ruleset and load it at boot.
	saved := filepath.Join(t.TempDir(), "saved.nft")
	listing := host.Run(t, "nft list table ip wherry")
	t.Log(listing)
	w.must(os.WriteFile(saved, []byte(listing+"\n"), 0o600))
	netnstest.New(t).Run(t, "nft -f "+saved)
}

func TestForwardingStaysOffWithoutItsGuard(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	path := os.Getenv("PATH")
	t.Setenv("PATH", t.TempDir())
	w.launch()
	_, err := w.agent.Attach(t.Context(), network.Pod{UID: "a", NetNS: netnstest.New(t).Path()})
	if err == nil || !strings.Contains(err.Error(), "iptables") {
		t.Errorf("without iptables, Attach returned %v", err)
	}
	if setting, err := os.ReadFile("/proc/sys/net/ipv4/ip_forward"); string(setting) != "0\n" {
		t.Errorf("ip_forward is %q (%v), want 0", setting, err)
	}
	t.Setenv("PATH", path)
	w.eventually("the network is ready", func() bool { _, err := w.agent.Status(); return err == nil })
}
