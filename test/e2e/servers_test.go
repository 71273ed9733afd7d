package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

// joinAsServer is join for a further server, whose own API the host's client then uses.
func (c *cluster) joinAsServer(t *testing.T, server *cluster, token string, flags ...string) {
	t.Helper()
	c.join(t, server, token, append([]string{"--control-plane"}, flags...)...)
	must(t, c.connect())
	c.config.Host = "https://" + c.Addr().String() + ":6443"
}

func (c *cluster) stop(t *testing.T) {
	t.Helper()
	must(t, c.process.Signal(syscall.SIGTERM))
	must(t, c.process.Wait(t.Context()))
}

// fails runs wherry, which must end with an error that says why.
func (c *cluster) fails(t *testing.T, why string, args ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if out, err := c.Command(ctx, append([]string{c.binary}, args...)...).CombinedOutput(); err == nil || !strings.Contains(string(out), why) {
		t.Fatalf("wherry %s: want an error that says %q, got %v: %s", args[0], why, err, out)
	}
}

// awaitServers waits until wherry server list shows names and states, such as "host-1 leader host-2 up".
func (c *cluster) awaitServers(t *testing.T, want string) {
	t.Helper()
	eventually(t, "the servers are listed", func() error {
		out, err := c.Run(t.Context(), c.binary, "server", "list")
		words := slices.DeleteFunc(strings.Fields(out), func(word string) bool { return strings.Contains(word, ":") || word == strings.ToUpper(word) })
		return expect(strings.Join(words, " "), want, err)
	})
}

// on is the same namespace, reached through another server.
func (n *namespace) on(c *cluster) *namespace { return &namespace{cluster: c, t: n.t, name: n.name} }

func sleeper(name, node string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %s, terminationGracePeriodSeconds: 0,
  containers: [{name: main, image: "%s", command: [sleep, "1000"]}]}}`, name, node, lab.Image)
}

func TestThreeServersOutliveAnyOne(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 4)
	first, second, third, node := hosts[0], hosts[1], hosts[2], hosts[3]
	first.upForOthers(t)
	if listening := first.run(t, "busybox", "netstat", "-ltn"); strings.Contains(listening, ":2380") || strings.Contains(listening, ":2379") {
		t.Errorf("a lone server's store listens:\n%s", listening)
	}
	nodeToken, token := first.token(t), first.token(t, "--control-plane")
	node.join(t, first, nodeToken)
	second.fails(t, "the token is for nodes", "join", first.config.Host, "--token", nodeToken, "--control-plane")
	second.joinAsServer(t, first, token)
	must(t, second.process.WaitForOutput(t.Context(), "both are needed"))

	t.Log("a node becomes a server, and keeps its pod")
	n := first.namespace(t)
	third.join(t, first, nodeToken)
	for _, host := range []*cluster{second, third, node} {
		n.apply(sleeper(host.Name(), host.Name()))
		n.awaitPod(host.Name(), "is ready", isReady)
	}
	containers := func() string {
		return second.run(t, "docker", "ps", "-q") + third.run(t, "docker", "ps", "-q") + node.run(t, "docker", "ps", "-q")
	}
	before := containers()
	third.stop(t)
	third.joinAsServer(t, second, token)
	first.awaitServers(t, "host-1 leader host-2 up host-3 up")

	t.Log("the leader, which the node uses, loses power")
	must(t, first.PowerOff(t.Context()))
	died := time.Now()
	n = n.on(second)
	eventually(t, "the API takes a write", func() error {
		_, err := second.client.CoreV1().ConfigMaps(n.name).Create(t.Context(), &corev1.ConfigMap{GenerateName: "a"}, metav1.CreateOptions{})
		return err
	})
	answered := time.Since(died)
	n.kubectl("create", "deployment", "after", "--replicas=0", "--image", lab.Image)
	eventually(t, "the controllers act", func() error {
		return expect(fmt.Sprint(strings.Count(n.kubectl("get", "replicasets", "-o=name"), "after")), "1", nil)
	})
	t.Logf("the API answered after %s, and the controllers acted after %s", answered, time.Since(died))
	n.apply(sleeper("later", node.Name()))
	n.awaitPod("later", "is ready", isReady)
	n.kubectl("delete", "pod", "later")
	n.kubectl("wait", "node/host-1", "--for=condition=Ready=Unknown", "--timeout=60s")
	eventually(t, "an Event names that node alone", func() error {
		return expect(n.kubectl("get", "events", "-n=default", "--field-selector=reason=NodeNotReady", "-o=jsonpath={..involvedObject.name}"), "host-1", nil)
	})
	must(t, expect(n.kubectl("get", "endpointslice/kubernetes", "-n=default", "-o=jsonpath={..ready}"), "false true true", nil))

	t.Log("the node starts while the server in its URL is down")
	node.stop(t)
	node.join(t, first, nodeToken)

	t.Log("the first server returns at another address, far behind")
	for i := range 300 {
		_, err := second.client.CoreV1().ConfigMaps(n.name).Create(t.Context(), &corev1.ConfigMap{Name: fmt.Sprint("c", i)}, metav1.CreateOptions{})
		must(t, err)
	}
	must(t, first.PowerOn(t.Context()))
	first.run(t, "sh", "-ec", "ip addr flush dev eth0; ip addr add 198.51.100.31/24 dev eth0; ip route replace default via 198.51.100.1")
	first.up(t)
	first.awaitServers(t, "host-1 up host-2 leader host-3 up")
	n.on(first).kubectl("get", "configmap/c299")

	t.Log("the others restart in turn, as for an upgrade")
	for _, server := range []*cluster{second, third} {
		server.stop(t)
		n.on(first).kubectl("create", "configmap", "without-"+server.Name())
		server.joinAsServer(t, first, "")
	}
	first.awaitServers(t, "host-1 leader host-2 up host-3 up")

	t.Log("a leader that is cut off stays alive, and follows when it is back")
	must(t, first.Cut(t.Context()))
	second.awaitServers(t, "host-1 down host-2 leader host-3 up")
	must(t, first.Mend(t.Context()))
	first.awaitServers(t, "host-1 up host-2 leader host-3 up")
	eventually(t, "no pod has restarted", func() error { return expect(containers(), before, nil) })

	t.Log("servers are removed, dead and alive")
	first.fails(t, "cannot remove itself", "server", "remove", "host-1")
	must(t, third.PowerOff(t.Context()))
	second.run(t, second.binary, "server", "remove", "host-3")
	must(t, third.PowerOn(t.Context()))
	third.fails(t, "was removed from its cluster", "up")
	second.run(t, second.binary, "server", "remove", "host-1")
	if err := first.process.Wait(t.Context()); err == nil || !strings.Contains(first.process.Output(), "was removed from its cluster") {
		t.Errorf("the removed server ended with %v", err)
	}
	first.fails(t, "was removed from its cluster", "up")
	second.stop(t)
	second.up(t)
	second.awaitServers(t, "host-2 leader")
	n.apply(sleeper("last", node.Name()))
	n.awaitPod("last", "is ready", isReady)
}

func TestChangesOfServersThatFailOrOverlapHarmNothing(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 4)
	first, second := hosts[0], hosts[1]
	first.upForOthers(t)
	token := first.token(t, "--control-plane")

	t.Log("a node that cannot become a server goes on as a node, without the keys")
	second.join(t, first, token)
	second.stop(t)
	first.run(t, "iptables", "-I", "INPUT", "-p", "tcp", "--dport", "2380", "-j", "DROP")
	second.fails(t, "let that TCP port through", "join", first.config.Host, "--token", token, "--control-plane")
	second.join(t, first, "")
	second.run(t, "test", "!", "-e", "/var/lib/wherry/server.json")
	second.stop(t)
	first.run(t, "iptables", "-D", "INPUT", "1")

	t.Log("three join at once")
	for _, c := range hosts[1:] {
		var err error
		c.process, err = c.Start(context.Background(), c.binary, "join", first.config.Host, "--token", token, "--control-plane")
		must(t, err)
	}
	first.awaitServers(t, "host-1 leader host-2 up host-3 up host-4 up")
	for _, c := range hosts[1:] {
		must(t, c.process.WaitForOutput(t.Context(), "Wherry is ready"))
	}

	t.Log("the server that leads the store is removed")
	second.run(t, second.binary, "server", "remove", "host-1")

	t.Log("a removal that would cost the majority changes nothing")
	must(t, hosts[3].PowerOff(t.Context()))
	eventually(t, "the server is down", func() error {
		return expect(fmt.Sprint(strings.Count(second.run(t, second.binary, "server", "list"), "down")), "1", nil)
	})
	second.fails(t, "too few servers would be up", "server", "remove", "host-3")
	must(t, expect(sortedWords(second.run(t, second.binary, "kubectl", "get", "nodes", "-l=node-role.kubernetes.io/control-plane", "-o=name")),
		"node/host-2 node/host-3 node/host-4", nil))

	t.Log("the last server says what to do")
	must(t, hosts[2].PowerOff(t.Context()))
	eventually(t, "the log names the remedy", func() error {
		return expect(fmt.Sprint(strings.Count(second.process.Output(), "backup save --no-volumes")), "1", nil)
	})
}
