package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	names "wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/test/lab"
)

// join runs wherry join and waits for it to say that it is ready.
func (c *cluster) join(t *testing.T, server *cluster, token string, flags ...string) {
	t.Helper()
	var err error
	c.process, err = c.Start(context.Background(), append([]string{c.binary, "join", server.config.Host, "--token", token}, flags...)...)
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	must(t, c.process.WaitForOutput(ctx, "Wherry is ready"))
}

func (c *cluster) token(t *testing.T, flags ...string) string {
	t.Helper()
	return c.run(t, append([]string{c.binary, "token", "create"}, flags...)...)
}

// upForOthers starts a server, and has its config name the address at which other hosts reach it.
func (c *cluster) upForOthers(t *testing.T) {
	t.Helper()
	c.up(t)
	c.config.Host = "https://" + c.Addr().String() + ":6443"
}

// moveBehindRouter puts the host on a network of its own, which the switch routes to.
func (c *cluster) moveBehindRouter(t *testing.T) (addr string) {
	t.Helper()
	_, err := c.outside.Run(t.Context(), "sh", "-ec", `ip addr add 203.0.113.1/24 dev switch
		sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.switch.send_redirects=0`)
	must(t, err)
	c.run(t, "sh", "-ec", "ip addr flush dev eth0; ip addr add 203.0.113.13/24 dev eth0; ip route replace default via 203.0.113.1")
	return "203.0.113.13"
}

// everywhere has a pod on each node that serves its name, a large file, and its client's address.
var everywhere = fmt.Sprintf(`
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: web
        image: %s
        env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
        command:
        - sh
        - -ec
        - |
          cd /www; mkdir cgi-bin; echo $NODE >index.html; head -c 1000000 /dev/zero >large
          printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >cgi-bin/client; chmod +x cgi-bin/client
          echo serving on $NODE; exec httpd -f -p 0.0.0.0:8080
        readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
`, lab.Image)

func TestThreeHostsMakeOneNetwork(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	server, near, far := hosts[0], hosts[1], hosts[2]
	addrs := []string{server.Addr().String(), near.Addr().String(), far.moveBehindRouter(t)}
	server.upForOthers(t)
	token := server.token(t)
	began := time.Now()
	near.join(t, server, token)
	t.Logf("joining took %s", time.Since(began))
	far.join(t, server, token)

	n := server.namespace(t)
	n.apply(everywhere)
	var pods []corev1.Pod
	allReady := func() error {
		list, err := n.client.CoreV1().Pods(n.name).List(t.Context(), metav1.ListOptions{})
		pods = nil
		for i := range list.Items {
			if isReady(&list.Items[i]) {
				pods = append(pods, list.Items[i])
			}
		}
		return expect(fmt.Sprint(len(pods)), "3", err)
	}
	eventually(t, "each node has a ready pod", allReady)
	allPairsTalk := func() {
		for _, from := range pods {
			var script, want string
			for _, to := range pods {
				script += fmt.Sprintf("wget -qO- %[1]s:8080/cgi-bin/client; wget -qO- %[1]s:8080/large | wc -c; ", to.Status.PodIP)
				want += from.Status.PodIP + "\n1000000\n"
			}
			eventually(t, "the pod on "+from.Spec.NodeName+" reaches all, under its own address", func() error {
				got, err := n.tryKubectl("", "exec", from.Name, "--", "timeout", "10", "sh", "-ec", script)
				return expect(got, strings.TrimSpace(want), err)
			})
		}
	}
	allPairsTalk()

	port := n.webService().Spec.Ports[0].NodePort
	for i, pod := range pods {
		must(t, expect(n.kubectl("logs", pod.Name), "serving on "+pod.Spec.NodeName, nil))
		const byName = "for i in $(seq 60); do timeout 5 wget -qO- web; done"
		eventually(t, "the Service leads from "+pod.Spec.NodeName+" to all", func() error {
			got, err := n.tryKubectl("", "exec", pod.Name, "--", "sh", "-ec", byName+" | sort -u")
			return expect(got, "host-1\nhost-2\nhost-3", err)
		})
		must(t, expect(n.kubectl("exec", pod.Name, "--", "sh", "-ec", byName+" | grep -c host-"), "60", nil))
		answered := map[string]bool{}
		for range 60 {
			node, err := httpGet(server.outside, addrs[i], port)
			must(t, err)
			answered[node] = true
		}
		if len(answered) != len(hosts) {
			t.Errorf("the node port on %s reaches only %v", addrs[i], answered)
		}
		for _, host := range hosts {
			got, err := httpGet(host.Host, pod.Status.PodIP, 8080)
			must(t, expect(got, pod.Spec.NodeName, err))
		}
	}
	if routes := near.run(t, "ip", "route"); strings.Count(routes, "via "+addrs[0]+" dev eth0") != 1 || strings.Count(routes, "dev wherry-vxlan") != 1 {
		t.Errorf("want a plain route to the server and a tunnel to the far host:\n%s", routes)
	}

	t.Log("Docker 28's rules against routed traffic to its own containers do not hold pods back")
	for _, host := range hosts {
		host.run(t, "sh", "-ec", `iptables -t raw -A PREROUTING -d 172.17.0.0/16 ! -i docker0 -j DROP
			iptables -A DOCKER ! -i docker0 -o docker0 -j DROP; iptables -P FORWARD DROP`)
	}
	allPairsTalk()

	t.Log("a Service's traffic stays as near as it is asked to")
	reaches := func(want ...string) {
		t.Helper()
		for i, host := range hosts {
			eventually(t, host.Name()+" reaches "+want[i], func() error {
				got, err := host.Run(t.Context(), "sh", "-ec", `for i in $(seq 30); do timeout 5 busybox wget -qO- $0; done | sort -u | xargs`, n.webService().Spec.ClusterIP)
				return expect(got, want[i], err)
			})
		}
	}
	n.kubectl("patch", "service", "web", `--patch={"spec": {"trafficDistribution": "PreferSameNode"}}`)
	reaches("host-1", "host-2", "host-3")
	n.kubectl("patch", "service", "web", `--patch={"spec": {"trafficDistribution": "PreferSameZone"}}`)
	n.kubectl("label", "nodes", "host-1", "host-2", corev1.LabelTopologyZone+"=near")
	n.kubectl("label", "nodes", "host-3", corev1.LabelTopologyZone+"=far")
	reaches("host-1 host-2", "host-1 host-2", "host-3")

	t.Log("a label has a node use the tunnel on its own segment too")
	n.kubectl("label", "node", near.Name(), names.TunnelLabel+"=true")
	eventually(t, "both ends have changed their routes", func() error {
		return expect(fmt.Sprint(strings.Count(near.run(t, "ip", "route")+server.run(t, "ip", "route"), "dev wherry-vxlan")), "4", nil)
	})
	allPairsTalk()
	n.kubectl("label", "node", near.Name(), names.TunnelLabel+"-")

	t.Log("a tunnel that someone deletes comes back as its peers know it")
	far.run(t, "ip", "link", "delete", "wherry-vxlan")
	allPairsTalk()
	// The lab's links do not show the fault that offload causes on real ones, so the setting is checked.
	for _, host := range hosts {
		if settings := host.run(t, "ethtool", "--show-offload", "wherry-vxlan"); !strings.Contains(settings, "tx-checksumming: off") {
			t.Errorf("the tunnel of %s leaves checksums to the hardware:\n%s", host.Name(), settings)
		}
	}

	t.Log("a machine that is no node cannot reach pods, by a route or through the tunnel")
	victim := pods[0]
	_, err := server.outside.Run(t.Context(), "ip", "route", "add", victim.Status.PodIP, "via", victim.Status.HostIP)
	must(t, err)
	if got, err := httpGet(server.outside, victim.Status.PodIP, 8080); err == nil {
		t.Errorf("the pod answered %q", got)
	}
	tunnelled := func() string { return server.run(t, "cat", "/sys/class/net/wherry-vxlan/statistics/rx_packets") }
	must(t, far.Cut(t.Context()))
	before := tunnelled()
	_, err = server.outside.Run(t.Context(), "sh", "-ec", fmt.Sprintf(`ip link add stranger type vxlan id 87 remote %s dstport %d
		ip addr add 192.0.2.1/24 dev stranger; ip link set stranger up; busybox ping -c1 -W1 192.0.2.2 || true`, addrs[0], names.OverlayPort))
	must(t, err)
	must(t, expect(tunnelled(), before, nil))
	must(t, far.Mend(t.Context()))

	t.Log("the same line works after a power cut, with the token gone")
	n.kubectl("delete", "jointokens", "--all")
	must(t, near.PowerOff(t.Context()))
	must(t, near.PowerOn(t.Context()))
	near.join(t, server, token)
	eventually(t, "the pod is back", func() error {
		return expect(n.kubectl("get", "pods", "--field-selector=spec.nodeName=host-2", "-o=jsonpath={..restartCount}/{..ready}"), "1/true", allReady())
	})
	allPairsTalk()

	t.Log("a node that is deleted loses its routes")
	must(t, far.PowerOff(t.Context()))
	n.kubectl("delete", "node", far.Name())
	eventually(t, "the tunnel is removed", func() error {
		return expect(fmt.Sprint(strings.Count(server.run(t, "ip", "link"), "wherry-vxlan")), "0", nil)
	})
}

func TestOnlyAGoodTokenJoins(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	server.upForOthers(t)
	n := server.namespace(t)
	refused := func(token, name, why string) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		out, err := node.Command(ctx, node.binary, "join", server.Addr().String(), "--token", token,
			"--node-name", name, "--data-dir", "/var/lib/refused", "--agent-port", "10251").CombinedOutput()
		if err == nil || !strings.Contains(string(out), why) || strings.Contains(string(out), token) {
			t.Errorf("joining as %s: want a refusal that says %q, got %v: %s", name, why, err, out)
		}
	}
	const gone = "expired or was revoked"
	refused(server.token(t, "--ttl=1ns"), "late", gone)
	revoked, once := server.token(t), server.token(t, "--single-use")
	n.kubectl("delete", "jointoken", strings.Split(revoked, ".")[1])
	refused(revoked, "revoked", gone)
	secret, pin := strings.Split(once, ".")[2], strings.Split(once, ".")[3]
	refused(strings.Replace(once, secret, strings.Repeat("a", len(secret)), 1), "guess", gone)
	refused(strings.Replace(once, pin, strings.Repeat("0", len(pin)), 1), "lost", "not the cluster that the token was made for")
	refused(once[:len(once)-1], "short", "not a whole join token")
	refused(once, server.Name(), "a server has that name")
	if out, err := n.tryKubectl("", "--kubeconfig=/dev/null", "--server", server.config.Host, "--insecure-skip-tls-verify", "--token", once, "get", "nodes"); err == nil || !strings.Contains(err.Error(), "must be logged in") {
		t.Errorf("a token lists nodes: %v: %s", err, out)
	}

	node.join(t, server, once)
	refused(once, "second", "has been used")
	refused(server.token(t), node.Name(), "another host has that name")
	must(t, expect(n.kubectl("get", "nodes", "-o=name"), "node/host-1\nnode/host-2", nil))
	for what, text := range map[string]string{
		"stored token": n.kubectl("get", "jointokens", "-o=yaml"), "server's log": server.process.Output(), "node's log": node.process.Output(),
	} {
		if strings.Contains(text, secret) {
			t.Errorf("the %s has the secret", what)
		}
	}
}
