package network_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet/netns"
	"wherry.dev/wherry/internal/hostnet/netnstest"
	"wherry.dev/wherry/nodeagent/network"
)

const (
	nodeName  = "node"
	nodeIP    = "198.51.100.11"
	outsideIP = "198.51.100.1"
	patience  = 20 * time.Second
)

var (
	host           = netnstest.Here
	clusterNetwork = cluster.Network{
		PodCIDR: netip.MustParsePrefix("10.52.0.0/16"), ServiceCIDR: netip.MustParsePrefix("10.53.0.0/16"), Domain: "cluster.local",
	}
)

// A world is a host, which is the test's own namespace, with an agent and one neighbour: its router.
// The neighbour has no route to pods.
type world struct {
	*testing.T
	outside netnstest.Namespace
	client  *fake.Clientset
	events  *record.FakeRecorder
	podCIDR string

	agent *network.Network
	stop  func()
}

// newWorld returns nil in the process that only waits for the isolated one. It starts no agent.
func newWorld(t *testing.T, programs ...string) *world {
	t.Helper()
	if !netnstest.Isolate(t, append(programs, "nft", "iptables")...) {
		return nil
	}
	w := &world{T: t, outside: netnstest.New(t), client: fake.NewSimpleClientset(), events: record.NewFakeRecorder(100), podCIDR: "10.52.0.0/24"}
	host.Run(t, `echo 0 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
		ip link add eth0 mtu 1400 up type veth peer name eth0 mtu 1400 netns `+w.outside.Path()+`
		ip addr add `+nodeIP+`/24 dev eth0; ip route add default via `+outsideIP)
	w.outside.Run(t, `echo 0 >/proc/sys/net/ipv4/ip_forward
		ip link set lo up; ip link set eth0 up; ip addr add `+outsideIP+`/24 dev eth0`)
	return w
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// launch starts an agent without waiting for it.
func (w *world) launch() {
	w.Helper()
	factory := informers.NewSharedInformerFactory(w.client, 0)
	agent, err := network.New(network.Options{
		NodeName: nodeName, NodeIP: netip.MustParseAddr(nodeIP), Cluster: clusterNetwork, Events: w.events,
		Services: factory.Core().V1().Services(), EndpointSlices: factory.Discovery().V1().EndpointSlices(),
		Nodes: factory.Core().V1().Nodes(), Policies: factory.Networking().V1().NetworkPolicies(), OwnPods: factory.Core().V1().Pods(),
	})
	w.must(err)
	ctx, cancel := context.WithCancel(context.Background())
	done, watches := make(chan error, 1), w.watches()
	go func() { done <- agent.Run(ctx) }()
	factory.Start(ctx.Done())
	go agent.Release(ctx)
	agent.SetPodCIDR(netip.MustParsePrefix(w.podCIDR))
	w.agent, w.stop = agent, sync.OnceFunc(func() {
		cancel()
		w.must(<-done)
		factory.Shutdown()
	})
	w.Cleanup(w.stop)
	// The fake loses what happens between a list and its watch.
	w.eventually("the informers watch", func() bool { return w.watches() == watches+5 })
}

func (w *world) watches() (count int) {
	for _, action := range w.client.Actions() {
		if action.GetVerb() == "watch" {
			count++
		}
	}
	return count
}

func (w *world) start() {
	w.Helper()
	w.launch()
	for deadline := time.After(patience); ; {
		changed, err := w.agent.Status()
		if err == nil {
			return
		}
		select {
		case <-changed:
		case <-deadline:
			w.Fatalf("the network is not ready: %v", err)
		}
	}
}

func (w *world) restart() {
	w.Helper()
	w.stop()
	w.start()
}

func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			w.Fatalf("gave up waiting until %s\n%s", what, host.Run(w.T, "nft list ruleset | head -200"))
		}
	}
}

// A pod answers on TCP and UDP port 8080, as serve does.
type pod struct {
	netnstest.Namespace
	name, ip string
}

func (w *world) pod(name string, hostPorts ...network.HostPort) pod {
	w.Helper()
	ns := netnstest.New(w.T)
	addr, err := w.agent.Attach(w.Context(), network.Pod{UID: types.UID(name), NetNS: ns.Path(), HostPorts: hostPorts})
	w.must(err)
	w.serve(ns, name, ":8080")
	return pod{ns, name, addr.String()}
}

// serve answers each TCP line and UDP datagram with its name and the client's address.
func (w *world) serve(ns netnstest.Namespace, name, address string) (stop func()) {
	w.Helper()
	var listener net.Listener
	var packets net.PacketConn
	ns.Do(w.T, func() (err error) {
		if listener, err = net.Listen("tcp4", address); err == nil {
			packets, err = net.ListenPacket("udp4", address)
		}
		return err
	})
	answer := func(client net.Addr) []byte {
		return fmt.Appendf(nil, "%s sees %s\n", name, netip.MustParseAddrPort(client.String()).Addr())
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					_, _ = conn.Write(answer(conn.RemoteAddr()))
				}
			}()
		}
	}()
	go func() {
		for buffer := make([]byte, 64); ; {
			_, client, err := packets.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = packets.WriteTo(answer(client), client)
		}
	}()
	stop = func() { _, _ = listener.Close(), packets.Close() }
	w.Cleanup(stop)
	return stop
}

const refused, silence = "refused", "silence"

// exchange returns the answer to one line, or refused, or silence.
func exchange(conn net.Conn, wait time.Duration) string {
	_ = conn.SetDeadline(time.Now().Add(wait))
	if _, err := conn.Write([]byte("\n")); err != nil {
		return outcome(err)
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err != nil {
		return outcome(err)
	}
	return strings.TrimSpace(line)
}

func outcome(err error) string {
	if errors.Is(err, syscall.ECONNREFUSED) {
		return refused
	}
	if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		return silence
	}
	return err.Error()
}

// ask makes one connection, to "HOST:PORT" or "udp HOST:PORT".
func ask(from netnstest.Namespace, target string, wait time.Duration) string {
	protocol := "tcp"
	if address, ok := strings.CutPrefix(target, "udp "); ok {
		protocol, target = "udp", address
	}
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	conn, err := netns.Dial(ctx, from.Path(), protocol, target)
	if err != nil {
		return outcome(err)
	}
	defer conn.Close()
	return exchange(conn, wait)
}

// expect waits until a new connection gets an answer that starts with want.
func (w *world) expect(from netnstest.Namespace, target, want string) {
	w.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		got := ask(from, target, 300*time.Millisecond)
		if strings.HasPrefix(got, want) {
			return
		}
		if time.Now().After(deadline) {
			w.Fatalf("%s: got %q, want %q\n%s", target, got, want, host.Run(w.T, "nft list ruleset | head -200"))
		}
	}
}

func (w *world) dial(from netnstest.Namespace, protocol, address string) net.Conn {
	w.Helper()
	conn, err := netns.Dial(w.Context(), from.Path(), protocol, address)
	w.must(err)
	w.Cleanup(func() { _ = conn.Close() })
	return conn
}

var (
	servicesResource = corev1.SchemeGroupVersion.WithResource("services")
	slicesResource   = discoveryv1.SchemeGroupVersion.WithResource("endpointslices")
)

func (w *world) put(resource schema.GroupVersionResource, object runtime.Object) {
	w.Helper()
	if w.client.Tracker().Update(resource, object, "default") != nil {
		w.must(w.client.Tracker().Create(resource, object, "default"))
	}
}

// service puts a Service with TCP and UDP port 80.
func (w *world) service(name, clusterIP string, nodePort int32, edits ...func(*corev1.Service)) {
	w.Helper()
	service := &corev1.Service{
		Namespace: "default", Name: name,
		Spec: corev1.ServiceSpec{ClusterIP: clusterIP, Ports: []corev1.ServicePort{
			{Name: "tcp", Protocol: corev1.ProtocolTCP, Port: 80, NodePort: nodePort},
			{Name: "udp", Protocol: corev1.ProtocolUDP, Port: 80, NodePort: nodePort},
		}},
	}
	for _, edit := range edits {
		edit(service)
	}
	w.put(servicesResource, service)
}

func (w *world) deleteService(name string) {
	w.Helper()
	w.must(w.client.Tracker().Delete(servicesResource, "default", name))
}

func (w *world) endpoints(service string, endpoints ...discoveryv1.Endpoint) {
	w.Helper()
	w.put(slicesResource, &discoveryv1.EndpointSlice{
		Namespace: "default", Name: service, Labels: map[string]string{discoveryv1.LabelServiceName: service},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   endpoints,
		Ports: []discoveryv1.EndpointPort{
			{Name: new("tcp"), Protocol: new(corev1.ProtocolTCP), Port: new(int32(8080))},
			{Name: new("udp"), Protocol: new(corev1.ProtocolUDP), Port: new(int32(8080))},
		},
	})
}

func ready(ip string) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{Addresses: []string{ip}, NodeName: new(nodeName)}
}

func elsewhere(ip string) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{Addresses: []string{ip}, NodeName: new("another")}
}

func terminating(ip string) discoveryv1.Endpoint {
	e := ready(ip)
	e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	return e
}
