package network_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/hostnet/netnstest"
)

// spread counts which servers answer many connections.
func spread(from netnstest.Namespace, target string, connections int) map[string]int {
	counts := map[string]int{}
	for range connections {
		name, _, _ := strings.Cut(ask(from, target, patience), " sees ")
		counts[name]++
	}
	return counts
}

func TestServicesAnswerByClusterIPNodePortAndHairpin(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	host.Run(t, "f=/proc/sys/net/bridge/bridge-nf-call-iptables; [ ! -e $f ] || echo 0 >$f")
	w.start()
	a, b, c := w.pod("a"), w.pod("b"), w.pod("c")
	w.service("web", "10.53.0.20", 30080)
	w.endpoints("web", ready(a.ip))
	for _, protocol := range []string{"", "udp "} {
		w.expect(b.Namespace, protocol+"10.53.0.20:80", "a sees "+b.ip)
		w.expect(a.Namespace, protocol+"10.53.0.20:80", "a sees "+nodeIP)
		w.expect(host, protocol+"10.53.0.20:80", "a sees "+nodeIP)
		for _, from := range []netnstest.Namespace{w.outside, host, a.Namespace, b.Namespace} {
			w.expect(from, protocol+nodeIP+":30080", "a sees "+nodeIP)
		}
	}
	w.expect(host, "127.0.0.1:30080", refused)

	w.endpoints("web", ready(a.ip), ready(b.ip), ready(c.ip))
	w.expect(host, "10.53.0.20:80", "c sees")
	// Each expects 200, with a standard deviation under 12.
	if got := spread(host, "10.53.0.20:80", 600); len(got) != 3 || min(got["a"], got["b"], got["c"]) < 130 {
		t.Errorf("connections went to %v, want an even spread", got)
	}

	w.endpoints("web")
	for _, from := range []netnstest.Namespace{host, a.Namespace} {
		w.expect(from, "10.53.0.20:80", refused)
	}
	w.expect(a.Namespace, "udp 10.53.0.20:80", refused)
	if got := spread(w.outside, nodeIP+":30080", 30); got[refused] != 30 {
		t.Errorf("with no endpoint: got %v, want all refused", got)
	}

	// Endpoints that are not pods: on the host, as the API server is, and on another machine.
	w.serve(host, "host", ":8080")
	w.endpoints("web", ready(nodeIP))
	w.expect(a.Namespace, "10.53.0.20:80", "host sees "+a.ip)
	w.expect(host, "10.53.0.20:80", "host sees")
	w.serve(w.outside, "outside", ":8080")
	w.endpoints("web", elsewhere(outsideIP))
	w.expect(a.Namespace, "10.53.0.20:80", "outside sees "+nodeIP)
	w.expect(w.outside, nodeIP+":30080", "outside sees "+nodeIP)
}

func TestTerminatingEndpointsAreTheLastResort(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	old, fresh := w.pod("old"), w.pod("fresh")
	w.service("web", "10.53.0.20", 0)
	w.endpoints("web", terminating(old.ip))
	w.expect(host, "10.53.0.20:80", "old sees")
	draining := w.dial(host, "tcp", "10.53.0.20:80")

	w.endpoints("web", terminating(old.ip), ready(fresh.ip))
	w.expect(host, "10.53.0.20:80", "fresh sees")
	if got := spread(host, "10.53.0.20:80", 30); got["fresh"] != 30 {
		t.Errorf("connections went to %v, want all to the ready pod", got)
	}
	if got := exchange(draining, patience); !strings.HasPrefix(got, "old sees") {
		t.Errorf("an open connection to the terminating pod got %q", got)
	}
}

func TestTrafficPoliciesAndLoadBalancers(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	w.outside.Run(t, "ip route add 203.0.113.0/24 via "+nodeIP)
	near, far, client := w.pod("near"), w.pod("far"), w.pod("client")
	balanced := func(sources ...string) func(*corev1.Service) {
		return func(s *corev1.Service) {
			s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, sources
			s.Spec.ExternalIPs, s.Spec.HealthCheckNodePort = []string{"203.0.113.1"}, 30999
			s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
			s.Spec.InternalTrafficPolicy = ptr.To(corev1.ServiceInternalTrafficPolicyLocal)
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.2"}, {IP: nodeIP}}
		}
	}
	health := func() int {
		response, err := (&http.Client{Transport: &http.Transport{}}).Get("http://" + nodeIP + ":30999/healthz")
		w.must(err)
		defer response.Body.Close()
		return response.StatusCode
	}
	w.service("web", "10.53.0.20", 30080, balanced("198.51.100.0/28"))
	w.endpoints("web", ready(near.ip), elsewhere(far.ip))
	for _, target := range []string{nodeIP + ":30080", "203.0.113.1:80", "203.0.113.2:80", nodeIP + ":80"} {
		w.expect(w.outside, target, "near sees "+outsideIP)
		if got := spread(w.outside, target, 20); got["near"] != 20 {
			t.Errorf("%s led to %v, want only the local pod", target, got)
		}
	}
	if got := spread(client.Namespace, "10.53.0.20:80", 20); got["near"] != 20 {
		t.Errorf("the cluster IP led to %v, want only the local pod", got)
	}
	if got := health(); got != http.StatusOK {
		t.Errorf("with a local pod the health check gives %d", got)
	}

	w.service("web", "10.53.0.20", 30080, balanced("192.0.2.0/24", "fd00::/8"))
	w.expect(w.outside, "203.0.113.2:80", silence)
	w.expect(w.outside, "203.0.113.1:80", "near sees")

	w.endpoints("web", elsewhere(far.ip))
	w.expect(w.outside, nodeIP+":30080", silence)
	w.expect(client.Namespace, "10.53.0.20:80", silence)
	w.expect(client.Namespace, "203.0.113.1:80", "far sees "+client.ip)
	w.expect(host, nodeIP+":30080", "far sees")
	if got := health(); got != http.StatusServiceUnavailable {
		t.Errorf("with no local pod the health check gives %d", got)
	}
}

func sticky(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }

func TestAffinityHoldsAcrossChangesAndRestarts(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	a, b, c := w.pod("a"), w.pod("b"), w.pod("c")
	w.service("web", "10.53.0.20", 0, sticky)
	w.endpoints("web", ready(b.ip))
	w.expect(host, "10.53.0.20:80", "b sees")
	w.endpoints("web", ready(a.ip), ready(b.ip), ready(c.ip))
	for range 8 {
		if got := spread(host, "10.53.0.20:80", 20); got["b"] != 20 {
			t.Fatalf("connections went to %v, want all to b", got)
		}
		w.restart()
	}
	w.endpoints("web", ready(a.ip))
	w.expect(host, "10.53.0.20:80", "a sees")
}

func TestServicesTakeNoPortThatIsInUse(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	stopProgram := w.serve(host, "program", ":30080")
	w.serve(host, "webserver", ":80")
	w.start()
	a := w.pod("a")
	w.endpoints("web", ready(a.ip))
	w.service("web", "10.53.0.20", 30080, func(s *corev1.Service) { s.Spec.ExternalIPs = []string{nodeIP, "10.53.0.1"} })
	w.expect(host, "10.53.0.20:80", "a sees")
	w.expect(w.outside, nodeIP+":30080", "program sees")
	w.expect(w.outside, "udp "+nodeIP+":30080", "program sees")
	w.expect(w.outside, nodeIP+":80", "webserver sees")
	w.expect(host, "10.53.0.1:80", refused)
	if event := <-w.events.Events; !strings.Contains(event, "port 30080/TCP is already in use on the host") {
		t.Errorf("the Service was told %q", event)
	}

	stopProgram()
	host.Run(t, "ip addr add 198.51.100.12/24 dev eth0") // This brings the next check of the host forward.
	w.expect(w.outside, nodeIP+":30080", "a sees")
	if listener, err := net.Listen("tcp4", ":30080"); err == nil {
		_ = listener.Close()
		t.Error("a program could listen on a node port, where it would hear nothing")
	}
	w.deleteService("web")
	w.expect(w.outside, nodeIP+":30080", refused)
	w.serve(host, "program", ":30080")
}

func TestUDPClientsFollowEveryChange(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	a, b, client := w.pod("a"), w.pod("b"), w.pod("client")
	sockets := []net.Conn{
		w.dial(client.Namespace, "udp", "10.53.0.20:80"), w.dial(host, "udp", "10.53.0.20:80"), w.dial(w.outside, "udp", nodeIP+":30080"),
	}
	follow := func(name string) {
		t.Helper()
		for _, socket := range sockets {
			w.eventually(fmt.Sprintf("%s reaches %q", socket.LocalAddr(), name), func() bool {
				got, _, answered := strings.Cut(exchange(socket, 100*time.Millisecond), " sees ")
				return answered && got == name || !answered && name == ""
			})
		}
	}
	follow("")
	w.service("web", "10.53.0.20", 30080)
	w.endpoints("web", ready(a.ip))
	follow("a")
	w.endpoints("web", ready(b.ip))
	follow("b")
	w.endpoints("web")
	follow("")
	w.endpoints("web", ready(a.ip))
	follow("a")

	// Only b gets new flows now, so one that a restart had deleted would move there.
	w.endpoints("web", terminating(a.ip), ready(b.ip))
	w.restart()
	w.service("later", "10.53.0.21", 0)
	w.endpoints("later", ready(b.ip))
	w.expect(host, "10.53.0.21:80", "b sees")
	follow("a")

	w.deleteService("web")
	follow("")
	w.service("web", "10.53.0.20", 30080)
	follow("b")
	w.stop()
	w.deleteService("web")
	w.start()
	follow("")
}

func TestRestartsLoseNoConnection(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	w.start()
	a, client := w.pod("a", webHostPort), w.pod("client")
	w.service("web", "10.53.0.20", 30080)
	w.endpoints("web", ready(a.ip))
	w.expect(host, "10.53.0.20:80", "a sees")
	lasting := w.dial(client.Namespace, "tcp", "10.53.0.20:80")

	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	for target, from := range map[string]netnstest.Namespace{"10.53.0.20:80": client.Namespace, nodeIP + ":30080": w.outside, nodeIP + ":8000": w.outside} {
		wg.Go(func() {
			for i := 0; i < 5000 && ctx.Err() == nil; i++ {
				if got := ask(from, target, patience); !strings.HasPrefix(got, "a sees") {
					t.Errorf("connection %d to %s got %q", i, target, got)
					return
				}
			}
		})
	}
	for range 10 {
		w.restart()
		if got := exchange(lasting, patience); !strings.HasPrefix(got, "a sees") {
			t.Fatalf("an open connection got %q", got)
		}
	}
}

func TestOneChangeAmongManyServicesIsQuick(t *testing.T) {
	w := newWorld(t)
	if w == nil {
		return
	}
	for i := range 2000 {
		w.service(fmt.Sprint("s", i), fmt.Sprintf("10.53.%d.%d", 1+i/250, 1+i%250), 0, func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[:1] })
		w.endpoints(fmt.Sprint("s", i), elsewhere("10.52.1.2"), elsewhere("10.52.1.3"))
	}
	began := time.Now()
	w.start()
	t.Logf("the first rules took %v", time.Since(began))
	pods := []pod{w.pod("a"), w.pod("b")}
	measure := func(what string, limit time.Duration, change func(i int) (target, want string)) {
		var times []time.Duration
		for i := range 21 {
			began := time.Now()
			target, want := change(i)
			w.expect(host, target, want)
			times = append(times, time.Since(began))
		}
		slices.Sort(times)
		t.Logf("%s: best %v, median %v", what, times[0], times[len(times)/2])
		// The best, since other tests may have the cores. Rewriting the table would miss the limit each time.
		if times[0] > limit {
			t.Errorf("%s took %v at best, want under %v", what, times[0], limit)
		}
	}
	measure("a changed endpoint", 50*time.Millisecond, func(i int) (string, string) {
		w.endpoints("s0", ready(pods[i%2].ip))
		return "10.53.1.1:80", pods[i%2].name + " sees"
	})
	measure("a new Service", 100*time.Millisecond, func(i int) (string, string) {
		w.service(fmt.Sprint("new", i), fmt.Sprint("10.53.100.", i+1), 0)
		w.endpoints(fmt.Sprint("new", i), ready(pods[0].ip))
		return fmt.Sprintf("10.53.100.%d:80", i+1), "a sees"
	})
}
