package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

// A hostFirewall is scripts that run one. It denies by default, apart from the ports that wherry join names.
type hostFirewall struct{ start, reload string }

func TestPodsWorkBehindUfw(t *testing.T) {
	testHostFirewall(t, hostFirewall{
		start: `cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw/
			sed -i 's/^IPV6=.*/IPV6=no/' /etc/default/ufw
			ufw logging off; ufw default deny incoming; ufw default deny routed
			ufw allow 6443,10250/tcp; ufw allow 8472/udp; ufw --force enable`,
		reload: "ufw reload",
	})
}

func TestPodsWorkBehindFirewalld(t *testing.T) { testHostFirewall(t, firewalld) }

var firewalld = hostFirewall{
	start: `mkdir /run/dbus; dbus-daemon --system --fork
			sed -i 's/^IPv6_rpfilter=.*/IPv6_rpfilter=no/' /etc/firewalld/firewalld.conf
			firewall-offline-cmd --add-port=6443/tcp --add-port=10250/tcp --add-port=8472/udp
			setsid -f firewalld --nofork </dev/null >/var/log/firewalld.out 2>&1
			timeout 90 sh -c 'until firewall-cmd --state 2>/run/state; do sleep 0.2; done' || { cat /run/state /var/log/firewalld* >&2; exit 1; }`,
	reload: "firewall-cmd --reload",
}

// installFirewalls lays the unpacked programs over the host's files. Hosts share /etc and /usr with this machine,
// which must get neither the programs nor their settings.
func (c *cluster) installFirewalls(t *testing.T) {
	t.Helper()
	unpacked, err := filepath.Abs("../../bin/firewalls")
	must(t, err)
	if _, err := os.Stat(unpacked); err != nil {
		t.Skip("this needs ufw and firewalld: run hack/install firewalls")
	}
	c.run(t, "sh", "-ec", `mkdir -p /run/etc/upper /run/etc/work; cp /etc/resolv.conf /run/etc/upper/
		mount -t overlay -o "lowerdir=$0/etc:/etc,upperdir=/run/etc/upper,workdir=/run/etc/work" overlay /etc
		mount -t overlay -o "lowerdir=$0/usr:/usr" overlay /usr`, unpacked)
}

// datagrams has a UDP server on each node, behind a Service.
const datagrams = `
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: udp}, spec: {selector: {matchLabels: {app: udp}}, template: {metadata: {labels: {app: udp}},
  spec: {terminationGracePeriodSeconds: 0, volumes: [{name: program, hostPath: {path: %s}}],
    containers: [{name: main, image: "%s", command: [/echo], volumeMounts: [{name: program, mountPath: /echo}]}]}}}}
---
{apiVersion: v1, kind: Service, metadata: {name: udp}, spec: {selector: {app: udp}, ports: [{port: 7, targetPort: 8080, protocol: UDP}]}}`

// exchangeDatagrams has a pod on each node ask every other, by its address and through a Service.
func (n *namespace) exchangeDatagrams() {
	n.t.Helper()
	program, err := echoProgram()
	must(n.t, err)
	n.apply(fmt.Sprintf(datagrams, program, lab.Image))
	n.kubectl("rollout", "status", "daemonset/udp")
	pods, err := n.client.CoreV1().Pods(n.name).List(n.t.Context(), metav1.ListOptions{LabelSelector: "app=udp"})
	must(n.t, err)
	for _, from := range pods.Items {
		var targets []string
		for _, to := range pods.Items {
			if to.Name != from.Name {
				targets = append(targets, to.Status.PodIP+":8080")
			}
		}
		eventually(n.t, "the pod on "+from.Spec.NodeName+" reaches the others by UDP, under its own address", func() error {
			got, err := n.tryKubectl("", append([]string{"exec", from.Name, "--", "/echo"}, targets...)...)
			return expect(got, from.Status.PodIP+"\n"+from.Status.PodIP, err)
		})
		eventually(n.t, "the pod on "+from.Spec.NodeName+" reaches a Service by UDP", func() error {
			_, err := n.tryKubectl("", append([]string{"exec", from.Name, "--", "/echo"}, slices.Repeat([]string{"udp:7"}, 20)...)...)
			return err
		})
	}
}

func testHostFirewall(t *testing.T, firewall hostFirewall) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	server, near, far := hosts[0], hosts[1], hosts[2]
	far.moveBehindRouter(t)
	for _, host := range hosts {
		host.installFirewalls(t)
	}
	// One firewall is there before Wherry, and one comes after. The far host brings the tunnel in.
	server.run(t, "sh", "-ec", firewall.start)
	server.upForOthers(t)
	near.join(t, server, server.token(t))
	far.join(t, server, server.token(t))
	near.run(t, "sh", "-ec", firewall.start)

	const undeclared = 8000
	for _, host := range []*lab.Host{server.Host, server.outside} {
		_, err := host.Run(t.Context(), "sh", "-ec", fmt.Sprint("hostname >/run/index.html; busybox httpd -h /run -p ", undeclared, " >/dev/null 2>&1"))
		must(t, err)
	}
	n := server.namespace(t)
	n.apply(everywhere)
	n.kubectl("rollout", "status", "daemonset/web")
	var pods []corev1.Pod
	eventually(t, "each node has a ready pod", func() error {
		list, err := n.client.CoreV1().Pods(n.name).List(t.Context(), metav1.ListOptions{})
		pods = slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return !isReady(&pod) })
		return expect(fmt.Sprint(len(pods)), "3", err)
	})
	nodePort := n.webService().Spec.Ports[0].NodePort
	script := fmt.Sprintf("nc kubernetes.default 443 </dev/null; wget -qO- web; wget -qO- %s:%d; ", server.outside.Addr(), undeclared)
	for _, pod := range pods {
		script += "wget -qO- " + pod.Status.PodIP + ":8080; "
	}
	check := func() {
		t.Helper()
		for _, pod := range pods {
			eventually(t, "the pod on "+pod.Spec.NodeName+" reaches DNS, the API, the outside and all pods", func() error {
				_, err := n.tryKubectl("", "exec", pod.Name, "--", "timeout", "10", "sh", "-ec", script)
				return err
			})
			for _, host := range hosts {
				got, err := httpGet(host.Host, pod.Status.PodIP, 8080)
				must(t, expect(got, pod.Spec.NodeName, err))
			}
		}
		for _, host := range []*cluster{server, near} {
			answered := map[string]bool{}
			eventually(t, "the node port of "+host.Name()+" reaches all pods", func() error {
				if node, err := httpGet(server.outside, host.Addr().String(), nodePort); err == nil {
					answered[node] = true
				}
				return expect(fmt.Sprint(len(answered)), "3", nil)
			})
		}
		got, err := httpGet(server.Host, server.Addr().String(), undeclared)
		must(t, expect(got, server.Name(), err))
		if _, err := httpGet(server.outside, server.Addr().String(), undeclared); err == nil {
			t.Error("a port that no object declares is open to the outside")
		}
		own := pods[slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.Spec.NodeName == server.Name() })]
		if _, err := n.tryKubectl("", "exec", own.Name, "--", "timeout", "2", "wget", "-qO-", fmt.Sprint(server.Addr(), ":", undeclared)); err == nil {
			t.Error("a port that no object declares is open to pods")
		}
	}
	check()
	n.exchangeDatagrams()

	t.Log("the firewalls are reloaded")
	server.run(t, "sh", "-ec", firewall.reload)
	near.run(t, "sh", "-ec", firewall.reload)
	check()

	t.Log("an agent mends a reload that it missed, and asks for none of its own")
	must(t, near.process.Signal(syscall.SIGTERM))
	must(t, near.process.Wait(t.Context()))
	near.run(t, "sh", "-ec", firewall.reload)
	near.join(t, server, "", "-v", "1")
	check()
	if strings.Contains(near.process.Output(), "Reloading") {
		t.Error("the agent reloaded a firewall that had its policy")
	}

	must(t, near.process.Signal(syscall.SIGTERM))
	must(t, near.process.Wait(t.Context()))
	near.run(t, near.binary, "reset", "--yes")
	if left := near.run(t, "sh", "-ec", "nft list ruleset; ls -R /etc/firewalld"); strings.Contains(strings.ToLower(left), "wherry") {
		t.Errorf("a reset left this in the firewall:\n%s", left)
	}
}
