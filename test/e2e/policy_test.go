package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"wherry.dev/wherry/test/lab"
)

// listener is a pod that serves on 80, on 81, and on a port named own.
func listener(name, role, node string, own int) string {
	return fmt.Sprintf(`
---
apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {role: %s}}
spec:
  nodeName: %s
  terminationGracePeriodSeconds: 0
  containers:
  - name: main
    image: %s
    command: [sh, -ec, 'echo ok >/www/index.html; cd /www; httpd -p 80; httpd -p 81; exec httpd -f -p %[5]d']
    ports: [{name: own, containerPort: %[5]d}]
    readinessProbe: {httpGet: {port: own}, periodSeconds: 1, failureThreshold: 30}
`, name, role, node, lab.Image, own)
}

func TestNetworkPoliciesHoldAcrossHosts(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server := hosts[0]
	server.upForOthers(t)
	hosts[1].join(t, server, server.token(t))
	home, abroad := server.namespace(t), server.namespace(t)
	home.apply(listener("db", "db", "host-1", 90) + listener("near", "app", "host-1", 91) + listener("far", "app", "host-2", 92) + `
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {selector: {role: db}, ports: [{port: 8000, targetPort: 80}]}`)
	abroad.apply(listener("guest", "app", "host-2", 93))
	homes := map[string]*namespace{"db": home, "near": home, "far": home, "guest": abroad}
	addrs := map[string]string{"host": server.Addr().String(), "service": home.kubectl("get", "service/db", "-o=jsonpath={.spec.clusterIP}")}
	for name, n := range homes {
		addrs[name] = n.awaitPod(name, "is ready", isReady).Status.PodIP
	}

	// holds waits until each claim does: "a>b:80" that pod a can connect to b, and "a!b:80" that it cannot.
	holds := func(claims string) {
		t.Helper()
		scripts := map[string]string{}
		for claim := range strings.FieldsSeq(claims) {
			from, target, allowed := strings.Cut(claim, ">")
			negation := ""
			if !allowed {
				from, target, _ = strings.Cut(claim, "!")
				negation = "!"
			}
			to, port, _ := strings.Cut(target, ":")
			try := fmt.Sprintf("nc -w 2 %s %s -e true", addrs[to], port)
			if to == "dns" {
				try = "timeout 2 nslookup kubernetes.default.svc.cluster.local"
			}
			scripts[from] += fmt.Sprintf("(%s %s >/dev/null 2>&1 || echo '%s') & ", negation, try, claim)
		}
		for from, script := range scripts {
			eventually(t, "no claim fails", func() error {
				failed, err := homes[from].tryKubectl("", "exec", from, "--", "sh", "-c", script+"wait")
				return expect(failed, "", err)
			})
		}
	}
	policy := func(spec string) {
		home.apply("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: only}, spec: {podSelector: {matchLabels: {role: db}}, " + spec + "}}")
	}
	guests := "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: " + abroad.name + "}}"

	holds("near>db:80 guest>db:81 db>far:80 db>dns db>host:6443 far>service:8000")
	policy("ingress: [{from: [{podSelector: {matchLabels: {role: app}}}], ports: [{port: 80}]}, {from: [{" + guests + "}], ports: [{port: own}]}]")
	holds("near>db:80 near!db:81 near!db:90 far>service:8000 guest>db:90 guest!db:80 guest!service:8000 db>service:8000 db>far:80")
	home.kubectl("label", "pod/far", "role=other", "--overwrite")
	holds("far!db:80")
	var many string
	for i := range 100 {
		many += fmt.Sprintf("192.0.2.%d/32, ", i)
	}
	policy(fmt.Sprintf("ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [%s/32]}}], ports: [{port: 81, endPort: 90}]}]", many+addrs["far"]))
	holds("guest>db:81 guest>db:90 guest!db:80 far!db:81")
	policy("policyTypes: [Egress], egress: [{ports: [{port: own}]}, {to: [{" + guests + ", podSelector: {matchLabels: {role: app}}}], ports: [{protocol: TCP}]}]")
	holds("db>near:91 db>far:92 db!far:80 db>guest:80 db!dns db!host:6443 far>db:80")
	policy("policyTypes: [Ingress, Egress], egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]}]")
	const closed = "db>dns db!near:80 db!host:6443 near!db:80 guest!db:80"
	holds(closed)
	got, err := httpGet(server.Host, addrs["db"], 80)
	must(t, expect(got, "ok", err))

	t.Log("a new pod is isolated from its first packet")
	home.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: eager, labels: {role: db}}, spec: {nodeName: host-2, restartPolicy: Never,
  containers: [{name: main, image: "%s", command: [sh, -c, '! nc -w 2 %s 80 -e true']}]}}`, lab.Image, addrs["far"]))
	home.kubectl("wait", "pod/eager", "--for=jsonpath={.status.phase}=Succeeded")

	t.Log("the rules outlast the agent, and go with the policy")
	must(t, server.process.Signal(syscall.SIGKILL))
	_ = server.process.Wait(t.Context()) // It reports the signal.
	if got, err := httpGet(hosts[1].Host, addrs["db"], 80); err == nil {
		t.Errorf("another host got %q", got)
	}
	server.up(t)
	holds(closed)
	home.kubectl("delete", "networkpolicy/only")
	holds("db>near:80 guest>db:80")
	eventually(t, "nothing is left", func() error {
		return expect(home.kubectl("get", "endpointslices", "-A", "-l=wherry.dev/policy-group", "-o=name"), "", nil)
	})
}
