package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	names "wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/test/lab"
)

func TestOnlyStatelessPodsLeaveADeadHostEarly(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	server.upForOthers(t)
	token := server.token(t)
	node.join(t, server, token)
	n := server.namespace(t)
	n.kubectl("cordon", server.Name())
	for _, w := range []struct{ name, kind, spec, podSpec string }{
		{name: "stateless", kind: "Deployment"},
		{name: "recreate", kind: "Deployment", spec: "strategy: {type: Recreate},"},
		{name: "files", kind: "Deployment", podSpec: "volumes: [{name: v, hostPath: {path: /var/log}}],"},
		{name: "tolerant", kind: "Deployment", podSpec: "tolerations: [{key: node.kubernetes.io/unreachable, operator: Exists}],"},
		{name: "set", kind: "StatefulSet"},
	} {
		n.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: %s, metadata: {name: %s}, spec: {%s selector: {matchLabels: {app: %[2]s}},
  template: {metadata: {labels: {app: %[2]s}}, spec: {%[4]s terminationGracePeriodSeconds: 1, containers: [{name: main, image: "%s", command: [sleep, "1000"]}]}}}}`,
			w.kind, w.name, w.spec, w.podSpec, lab.Image))
	}
	// state lists each pod's workload and node, whether it is ready, and whether it is being deleted.
	// A pod has no Ready condition until its node first reports on it.
	state := func() string {
		return sortedWords(n.kubectl("get", "pods", `-o=go-template=
			{{range .items}}{{.metadata.labels.app}}@{{.spec.nodeName}}
			{{- $ready := false}}{{range .status.conditions}}{{if eq .type "Ready"}}{{$ready = eq .status "True"}}{{end}}{{end}}
			{{- if not $ready}}:unready{{end}}
			{{- if .metadata.deletionTimestamp}}:leaving{{end}} {{end}}`))
	}
	await := func(want string) {
		t.Helper()
		eventually(t, "the pods are as expected", func() error { return expect(state(), sortedWords(want), nil) })
	}
	const calm = "files@host-2 recreate@host-2 set@host-2 tolerant@host-2 "
	await(calm + "stateless@host-2")
	n.kubectl("uncordon", server.Name())

	t.Log("a stopped agent on a live host moves nothing")
	must(t, node.process.Signal(syscall.SIGTERM))
	must(t, node.process.Wait(t.Context()))
	for began := time.Now(); time.Since(began) < 16*time.Second; time.Sleep(time.Second) {
		must(t, expect(state(), sortedWords(calm+"stateless@host-2"), nil))
	}
	node.join(t, server, token)
	eventually(t, "the node is heard", func() error {
		lease, err := n.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), node.Name(), metav1.GetOptions{})
		return expect(fmt.Sprint(len(names.HeardBy(lease))), "1", err)
	})

	must(t, node.Cut(t.Context()))
	cut := time.Now()
	n.kubectl("wait", "node/"+node.Name(), "--for=condition=Ready=Unknown", "--timeout=40s")
	noticed := time.Since(cut)
	await(strings.ReplaceAll(calm, "host-2", "host-2:unready") + "stateless@host-2:unready:leaving stateless@host-1")
	t.Logf("noticed after %s, and serving elsewhere after %s", noticed, time.Since(cut))

	must(t, node.Mend(t.Context()))
	await(calm + "stateless@host-1")
	must(t, expect(n.kubectl("get", "pods", "-o=jsonpath={..restartCount}"), "0 0 0 0 0", nil))
}

func TestAServerThatLosesMostNodesEvictsNothing(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	server := hosts[0]
	server.upForOthers(t)
	for _, node := range hosts[1:] {
		node.join(t, server, server.token(t))
	}
	n := server.namespace(t)
	n.kubectl("cordon", server.Name())
	n.apply(web("v1"))
	n.awaitWeb("v1")
	n.kubectl("uncordon", server.Name())
	state := func() string {
		return n.kubectl("get", "pods", "-o=jsonpath={..metadata.name} {..deletionTimestamp} {..containerID}")
	}
	before := state()

	must(t, server.Cut(t.Context()))
	n.kubectl("wait", "node/host-2", "node/host-3", "--for=condition=Ready=Unknown", "--timeout=80s")
	// The pods of a single dead node would have moved by now.
	for began := time.Now(); time.Since(began) < 15*time.Second; time.Sleep(time.Second) {
		must(t, expect(state(), before, nil))
	}
	must(t, server.Mend(t.Context()))
	n.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=80s")
	n.awaitWeb("v1")
	must(t, expect(state(), before, nil))
}

func sortedWords(text string) string {
	return strings.Join(slices.Sorted(strings.FieldsSeq(text)), " ")
}

func TestRolloutAndDrainDropNoRequest(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	server.upForOthers(t)
	node.join(t, server, server.token(t))
	n := server.namespace(t)
	// The pods ignore SIGTERM, so they serve out their grace period.
	version := func(name string) string {
		return strings.Replace(web(name), "terminationGracePeriodSeconds: 1", "terminationGracePeriodSeconds: 4", 1)
	}
	n.apply(version("v1") + `---
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: web}, spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: web}, spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}}`)
	n.awaitWeb("v1")
	ports := []int32{n.webService().Spec.Ports[0].NodePort, 80}
	n.kubectl("wait", "ingress/web", "--for=jsonpath={.status.loadBalancer.ingress}")

	ctx, stop := context.WithCancel(t.Context())
	var client sync.WaitGroup
	defer client.Wait()
	defer stop()
	client.Go(func() {
		for sent := 1; ctx.Err() == nil; sent++ {
			if got, err := httpGet(server.outside, server.Addr().String(), ports[sent%2]); err != nil || (got != "v1" && got != "v2") {
				t.Errorf("request %d, to port %d: %q, %v", sent, ports[sent%2], got, err)
			}
			time.Sleep(20 * time.Millisecond)
		}
	})
	n.apply(version("v2"))
	n.awaitWeb("v2")
	n.kubectl("drain", node.Name(), "--delete-emptydir-data")
	n.awaitWeb("v2")
}
