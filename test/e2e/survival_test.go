package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const containerIDs = "jsonpath={.items[*].status.containerStatuses[*].containerID}"

func TestPodsOutliveAKillAndAreAdopted(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	port, ids := n.webService().Spec.Ports[0].NodePort, n.kubectl("get", "pods", "-o", containerIDs)
	running := c.run(t, "docker", "ps", "--quiet")
	before, err := c.client.CoreV1().Pods(n.name).List(t.Context(), metav1.ListOptions{})
	must(t, err)

	must(t, c.process.Signal(syscall.SIGKILL))
	_ = c.process.Wait(t.Context()) // It reports the signal.
	got, err := httpGet(c.outside, c.Addr().String(), port)
	must(t, expect(got, "v1", err))

	c.up(t)
	// A new pod that becomes ready shows that the agent has been through the old ones.
	n.kubectl("run", "witness", "--image=busybox:lab", "--", "sleep", "600")
	n.awaitPod("witness", "is ready", isReady)
	n.kubectl("delete", "pod/witness", "--grace-period=1")
	must(t, expect(n.kubectl("get", "pods", "-o", containerIDs), ids, nil))
	eventually(t, "the same containers run", func() error {
		got, err := c.Run(t.Context(), "docker", "ps", "--quiet")
		return expect(got, running, err)
	})

	history, err := c.client.CoreV1().Pods(n.name).Watch(t.Context(), metav1.ListOptions{
		ResourceVersion: before.ResourceVersion, LabelSelector: "app=web", TimeoutSeconds: new(int64(1)),
	})
	must(t, err)
	for event := range history.ResultChan() {
		if pod, ok := event.Object.(*corev1.Pod); !ok || !isReady(pod) {
			t.Errorf("since the kill there was a %s of %v", event.Type, event.Object)
		}
	}
}

func TestEverythingReturnsAfterAPowerCut(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	n.kubectl("create", "secret", "generic", "last-write", "--from-literal=key=value")

	must(t, c.PowerOff(t.Context()))
	must(t, c.PowerOn(t.Context()))
	c.up(t)
	n.awaitWeb("v1")
	must(t, expect(n.kubectl("get", "secret/last-write", "-o", "jsonpath={.data.key}"), "dmFsdWU=", nil))
	eventually(t, "DNS and the Service work from a pod", func() error {
		got, err := n.tryKubectl("", "exec", "deployment/web", "--", "wget", "-qO-", "http://web")
		return expect(got, "v1", err)
	})
}

func TestStartIsOneLineAndCtrlCIsQuick(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	// Open streams must not hold up the exit.
	watch, err := c.client.CoreV1().Pods("").Watch(t.Context(), metav1.ListOptions{})
	must(t, err)
	defer watch.Stop()
	pod := n.kubectl("get", "pods", "-o", "jsonpath={.items[0].metadata.name}")
	logs, err := c.client.CoreV1().Pods(n.name).GetLogs(pod, &corev1.PodLogOptions{Follow: true}).Stream(t.Context())
	must(t, err)
	defer logs.Close()
	port := n.webService().Spec.Ports[0].NodePort

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	must(t, c.process.Signal(syscall.SIGINT))
	must(t, c.process.Wait(ctx))
	if output := strings.TrimSpace(c.process.Output()); strings.Contains(output, "\n") {
		t.Errorf("a start and a stop printed more than one line:\n%s", output)
	}
	got, err := httpGet(c.outside, c.Addr().String(), port)
	must(t, expect(got, "v1", err))
}

func TestDefaultRangesAvoidTheHostsRoutes(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.run(t, "ip", "route", "add", "10.0.0.0/8", "via", c.outside.Addr().String())
	c.up(t)
	n := c.namespace(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	addresses := n.kubectl("get", "pods", "-o", "jsonpath={.items[*].status.podIP}") + " " + n.webService().Spec.ClusterIP
	for address := range strings.FieldsSeq(addresses) {
		if strings.HasPrefix(address, "10.") {
			t.Errorf("%s is in a range that the host routes elsewhere", address)
		}
	}
}

func TestRefusalsAreOneLineWithARemedy(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	must(t, os.Mkdir(c.VarLib("future"), 0o755))
	must(t, os.WriteFile(c.VarLib("future", "format"), []byte("99\n"), 0o600))
	const listing = "ls -l --almost-all --full-time /var/lib/future; stat -c %a%y /var/lib/future"
	untouched := c.run(t, "sh", "-c", listing)

	for name, tc := range map[string]struct{ command, want string }{
		"same data folder": {"%s up", "already running on /var/lib/wherry: stop it"},
		"port in use":      {"%s up --data-dir /var/lib/second", "port 6443 is in use: stop the program that has it, or choose another with --port"},
		"no Docker":        {"env DOCKER_HOST=unix:///run/none.sock %s up", "Docker"},
		"no root":          {"setpriv --reuid=65534 --regid=65534 --clear-groups %s up", "needs root: use sudo"},
		"newer format":     {"%s up --data-dir /var/lib/future", "data format 99, and this wherry reads up to 1: upgrade"},
		"foreign folder":   {"%s up --data-dir /var/lib/docker", "not Wherry's"},
		"routed range":     {"%s up --data-dir /var/lib/third --port 7443 --agent-port 7444 --pod-cidr 198.51.0.0/16", "198.51.100.0/24"},
	} {
		t.Run(name, func(t *testing.T) {
			out, err := c.Command(t.Context(), strings.Fields(fmt.Sprintf(tc.command, c.binary))...).CombinedOutput()
			if _, failed := errors.AsType[*exec.ExitError](err); !failed || strings.Count(string(out), "\n") != 1 || !strings.Contains(string(out), tc.want) {
				t.Errorf("got %v and %q, want a failure and one line with %q", err, out, tc.want)
			}
		})
	}
	must(t, expect(c.run(t, "sh", "-c", listing), untouched, nil))
}
