package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/pki"
)

// age gives a stopped node the certificates that it would have had they been issued some time ago.
func (c *cluster) age(t *testing.T, server *cluster, by time.Duration) {
	t.Helper()
	var files struct {
		CA  pki.KeyPair
		Key []byte
	}
	read := func(host *cluster, name string, into any) {
		content, err := os.ReadFile(host.VarLib("wherry", name))
		must(t, err)
		must(t, json.Unmarshal(content, into))
	}
	read(server, "server.json", &struct{ CA *pki.KeyPair }{&files.CA})
	read(c, "node.json", &struct{ Key *[]byte }{&files.Key})
	authority, err := pki.LoadAuthority(files.CA)
	must(t, err)
	for _, name := range []string{"node-client.pem", "node-serving.pem"} {
		path := c.VarLib("wherry", name)
		pair, err := tls.LoadX509KeyPair(path, path)
		must(t, err)
		cert, err := authority.Sign(*pair.Leaf, pair.Leaf.PublicKey, pki.Lifetime-by)
		must(t, err)
		must(t, os.WriteFile(path, slices.Concat(cert, files.Key), 0o600))
	}
}

func TestANodeRenewsItsCertificatesWithItsKey(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	server.upForOthers(t)
	node.join(t, server, server.token(t))
	n := server.namespace(t)
	n.apply(sleeper("kept", node.Name()))
	n.awaitPod("kept", "is ready", isReady)
	for _, age := range []time.Duration{pki.Lifetime / 2, 2 * pki.Lifetime} {
		node.stop(t)
		node.age(t, server, age)
		node.join(t, server, "")
		eventually(t, "the certificate is new", func() error {
			path := node.VarLib("wherry", "node-client.pem")
			pair, err := tls.LoadX509KeyPair(path, path)
			must(t, err)
			return expect(fmt.Sprint(pki.IsDue(pair.Leaf.NotAfter, time.Now())), "false", nil)
		})
		n.kubectl("exec", "kept", "--", "true")
	}

	t.Log("deleting the Node revokes that, until there is a new token")
	node.stop(t)
	node.age(t, server, 2*pki.Lifetime)
	n.kubectl("delete", "node", node.Name())
	var err error
	node.process, err = node.Start(t.Context(), node.binary, "join", server.config.Host)
	must(t, err)
	must(t, node.process.WaitForOutput(t.Context(), "needs a new --token"))
	must(t, expect(n.kubectl("get", "nodes", "-o=name"), "node/host-1", nil))
	node.stop(t)
	node.join(t, server, server.token(t))
}

func TestAHostFollowsItsNetwork(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	move := func(addr string) {
		c.run(t, "sh", "-ec", "ip addr flush dev eth0; ip addr add "+addr+"/24 dev eth0; ip route replace default via 198.51.100.1")
	}
	c.run(t, "sh", "-ec", "ip addr flush dev eth0; ip addr flush dev docker0")
	c.launch(t)
	must(t, c.process.WaitForOutput(t.Context(), "Waiting for the network"))
	move("198.51.100.11")
	must(t, c.process.WaitForOutput(t.Context(), "Wherry is ready"))
	must(t, c.connect())
	n := c.namespace(t)
	n.apply(sleeper("kept", c.Name()))
	n.awaitPod("kept", "is ready", isReady)
	containers := c.run(t, "docker", "ps", "-q")

	c.run(t, "hostname", "renamed")
	move("198.51.100.41")
	eventually(t, "the node has the new address, and its old name", func() error {
		got, err := n.tryKubectl("", "get", "nodes", "-o=jsonpath={..addresses[*].address}")
		return expect(got, "198.51.100.41 host-1", err)
	})
	eventually(t, "the pod reaches the API", func() error {
		_, err := n.tryKubectl("", "exec", "kept", "--", "sh", "-c", "timeout 3 nc kubernetes.default.svc.cluster.local 443 -e true")
		return err
	})
	must(t, expect(c.run(t, "docker", "ps", "-q"), containers, nil))
}

func TestWritesAreRefusedBeforeTheDiskFills(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.run(t, "sh", "-ec", "mkdir /var/lib/small; mount -t tmpfs -o size=500m tmpfs /var/lib/small")
	flags := []string{"--no-agent", "--data-dir=/var/lib/small/wherry"}
	c.up(t, flags...)
	maps := c.client.CoreV1().ConfigMaps("default")
	add := func(name string) error {
		_, err := maps.Create(t.Context(), &corev1.ConfigMap{Name: name, Data: map[string]string{"a": strings.Repeat("x", 1e6)}}, metav1.CreateOptions{})
		return err
	}
	stored, err := 0, add("m0")
	for ; err == nil && stored < 500; err = add(fmt.Sprint("m", stored)) {
		stored++
	}
	if err == nil || !strings.Contains(err.Error(), "MiB free") {
		t.Fatalf("after %d MB: %v", stored, err)
	}

	t.Log("another program takes the rest")
	c.run(t, "sh", "-c", "cat /dev/zero >/var/lib/small/other || true")
	must(t, maps.Delete(t.Context(), "m0", metav1.DeleteOptions{}))
	c.stop(t)
	c.run(t, "sh", "-c", "cat /dev/zero >>/var/lib/small/other || true")
	c.fails(t, "is full: make room", append([]string{"up"}, flags...)...)
	c.run(t, "rm", "/var/lib/small/other")
	c.up(t, flags...)
	for i := 1; i < stored; i++ {
		_, err := maps.Get(t.Context(), fmt.Sprint("m", i), metav1.GetOptions{})
		must(t, err)
	}
	c.run(t, "mount", "-o", "remount,size=800m", "/var/lib/small")
	must(t, add("again"))
}
