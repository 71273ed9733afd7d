package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
)

func TestNodesAreTheLoadBalancer(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	const second = "198.51.100.22"
	node.run(t, "ip", "addr", "add", second+"/24", "dev", "eth0")
	server.upForOthers(t)
	node.join(t, server, server.token(t), "--proxy-bind-address", second)
	n := server.namespace(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	balancer := func(name string, port int, more string) {
		n.apply(fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s},
  spec: {type: LoadBalancer, selector: {app: web}, ports: [{port: %d, targetPort: 8080}], %s}}`, name, port, more))
	}
	awaitAddresses := func(name, want string) {
		t.Helper()
		eventually(t, name+" has its addresses", func() error {
			return expect(n.kubectl("get", "service", name, "-o=jsonpath={.status.loadBalancer.ingress[*].ip}"), want, nil)
		})
	}
	answers := func(host string, port int32, want bool) {
		t.Helper()
		eventually(t, fmt.Sprintf("%s:%d answers: %t", host, port, want), func() error {
			got, _ := httpGet(server.outside, host, port)
			return expect(fmt.Sprint(got == "v1"), fmt.Sprint(want), nil)
		})
	}
	first := server.Addr().String()

	balancer("classed", 81, "loadBalancerClass: example.com/other")
	balancer("front", 80, "")
	awaitAddresses("front", first+" "+second)
	awaitAddresses("classed", "")
	answers(first, 80, true)
	answers(second, 80, true)
	answers(node.Addr().String(), 80, false)
	answers(node.Addr().String(), n.webService().Spec.Ports[0].NodePort, false)
	answers(first, 81, false)

	balancer("front", 80, "loadBalancerSourceRanges: [192.0.2.0/24]")
	answers(first, 80, false)
	balancer("front", 80, "loadBalancerSourceRanges: [198.51.100.1/32]")
	answers(first, 80, true)

	n.apply(listener("single", "single", node.Name(), 90) + `---
{apiVersion: v1, kind: Service, metadata: {name: local}, spec: {type: LoadBalancer, externalTrafficPolicy: Local, selector: {role: single}, ports: [{port: 90}]}}`)
	n.awaitPod("single", "is ready", isReady)
	awaitAddresses("local", second)

	t.Log("the API's port stays the server's, also as the other node sees it")
	balancer("greedy", 6443, "")
	awaitAddresses("greedy", second)
	node.run(t, "kubectl", "--server", server.config.Host, "--kubeconfig", server.VarLib("wherry", "admin.kubeconfig"), "get", "nodes")

	balancer("late", 80, "")
	eventually(t, "the Service says why it waits", func() error {
		if said := n.kubectl("describe", "service/late"); !strings.Contains(said, "is in use by the Service "+n.name+"/front") {
			return fmt.Errorf("it says:\n%s", said)
		}
		return nil
	})
	awaitAddresses("late", "")
	n.kubectl("delete", "service/front")
	awaitAddresses("late", first+" "+second)

	n.kubectl("patch", "service/greedy", "--subresource=status", "--type=merge", `-p={"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.9"}]}}}`)
	answers(second, 6443, false)
	awaitAddresses("greedy", "192.0.2.9")

	must(t, server.process.Signal(syscall.SIGTERM))
	must(t, server.process.Wait(t.Context()))
	server.up(t, "--no-load-balancer")
	awaitAddresses("late", "")
	answers(first, 80, false)
}
