package network_test

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/hostnet/netnstest"
	"wherry.dev/wherry/nodeagent/network"
)

func (w *world) expectAddress(from netnstest.Namespace, protocol, name, want string) {
	w.Helper()
	w.eventually(fmt.Sprintf("%s is %s over %s", name, want, protocol), func() bool {
		var reply *dns.Msg
		from.Do(w.T, func() error {
			client := dns.Client{Net: protocol, Timeout: time.Second}
			reply, _, _ = client.Exchange(new(dns.Msg).SetQuestion(name, dns.TypeA), "10.53.0.10:53")
			return nil
		})
		return reply != nil && len(reply.Answer) > 0 && strings.HasSuffix(reply.Answer[len(reply.Answer)-1].String(), "\t"+want)
	})
}

func TestDNSServesPodsAndHostBesideTheHostsResolver(t *testing.T) {
	w := newWorld(t, "mount")
	if w == nil {
		return
	}
	// The host's resolver holds port 53 on every address, and resolv.conf names only its loopback one.
	packets, err := net.ListenPacket("udp4", ":53")
	w.must(err)
	listener, err := net.Listen("tcp4", ":53")
	w.must(err)
	defer packets.Close()
	defer listener.Close()
	stub := dns.HandlerFunc(func(out dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IP{192, 0, 2, 7}}}
		_ = out.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, packets, stub) }()
	go func() { _ = dns.ActivateAndServe(listener, nil, stub) }()
	file := filepath.Join(t.TempDir(), "resolv.conf")
	w.must(os.WriteFile(file, []byte("nameserver 127.0.0.53\nsearch lan\n"), 0o600))
	host.Run(t, "mount --bind "+file+" /etc/resolv.conf; mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/resolve")
	// The host's file may be a link into /run.
	host.Run(t, `[ -e /etc/resolv.conf ] || install -D `+file+` "$(readlink -m /etc/resolv.conf)"`)

	w.service("kube-dns", "10.53.0.10", 0, func(s *corev1.Service) { s.Spec.Ports[0].Port, s.Spec.Ports[1].Port = 53, 53 })
	w.service("web", "10.53.0.20", 0)
	w.service("alias", "", 0, func(s *corev1.Service) {
		s.Spec.Type, s.Spec.ExternalName = corev1.ServiceTypeExternalName, "example.test"
	})
	w.start()
	a := w.pod("a")
	for range 2 {
		for _, from := range []netnstest.Namespace{a.Namespace, host} {
			for _, protocol := range []string{"udp", "tcp"} {
				w.expectAddress(from, protocol, "web.default.svc.cluster.local.", "10.53.0.20")
				w.expectAddress(from, protocol, "example.test.", "192.0.2.7")
				w.expectAddress(from, protocol, "alias.default.svc.cluster.local.", "192.0.2.7")
			}
		}
		w.restart()
	}
	w.expect(w.outside, nodeIP+":553", refused)
	w.expect(w.outside, "udp "+nodeIP+":553", refused)
	if len(w.events.Events) > 0 {
		t.Errorf("unexpected event: %s", <-w.events.Events)
	}

	if got, err := network.HostResolver(false); err == nil || !strings.Contains(err.Error(), "loopback") || fmt.Sprint(got.Searches) != "[lan]" {
		t.Errorf("with only a stub: got %v, %v; want the search list and an error", got, err)
	}
	if got, err := network.HostResolver(true); err != nil || len(got.Nameservers) == 0 || !got.Nameservers[0].IsLoopback() {
		t.Errorf("on the host's network: got %v, %v; want the stub", got, err)
	}
	host.Run(t, "printf 'nameserver fd00::1\nnameserver "+outsideIP+"\n' >/run/systemd/resolve/resolv.conf")
	if got, err := network.HostResolver(false); fmt.Sprint(got.Nameservers, got.Searches) != "["+outsideIP+"] [lan]" {
		t.Errorf("with systemd-resolved's file: got %v, %v", got, err)
	}
}
