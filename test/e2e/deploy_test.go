package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

// web is a Deployment whose pods answer with their version, behind a Service.
func web(version string) string {
	return fmt.Sprintf(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{name: site, emptyDir: {}}]
      containers:
      - name: web
        image: %s
        command: [sh, -c, 'echo $(VERSION) >/site/index.html; exec httpd -f -p 8080 -h /site']
        env: [{name: VERSION, value: %s}]
        volumeMounts: [{name: site, mountPath: /site}]
        readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
`, lab.Image, version)
}

// httpGet fetches a page as a program on the given host would.
func httpGet(from *lab.Host, host string, port int32) (string, error) {
	client := http.Client{Timeout: 2 * time.Second, Transport: &http.Transport{DialContext: from.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://" + net.JoinHostPort(host, fmt.Sprint(port)))
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return strings.TrimSpace(string(body)), err
}

func expect(got, want string, err error) error {
	if err == nil && got != want {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return err
}

func (n *namespace) webService() *corev1.Service {
	n.t.Helper()
	service, err := n.client.CoreV1().Services(n.name).Get(n.t.Context(), "web", metav1.GetOptions{})
	must(n.t, err)
	return service
}

// awaitWeb waits until the web Service gives a version to another machine.
func (n *namespace) awaitWeb(version string) {
	n.t.Helper()
	n.kubectl("rollout", "status", "deployment/web")
	port := n.webService().Spec.Ports[0].NodePort
	eventually(n.t, "the node port answers "+version, func() error {
		got, err := httpGet(n.outside, n.Addr().String(), port)
		return expect(got, version, err)
	})
}

func (n *namespace) awaitNoContainers(podUIDs ...string) {
	n.t.Helper()
	eventually(n.t, "the containers are removed", func() error {
		labels, err := n.Run(n.t.Context(), "docker", "ps", "--all", "--no-trunc", "--format", "{{.Labels}}")
		for _, uid := range podUIDs {
			if strings.Contains(labels, uid) {
				return fmt.Errorf("pod %s still has one", uid)
			}
		}
		return err
	})
}

func TestDeploymentAnswersByClusterIPNameAndNodePort(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")

	got, err := httpGet(n.Host, n.webService().Spec.ClusterIP, 80)
	must(t, expect(got, "v1", err))
	for _, name := range []string{"web", "web." + n.name + ".svc.cluster.local"} {
		got, err = n.tryKubectl("", "exec", "deployment/web", "--", "wget", "-qO-", "http://"+name)
		must(t, expect(got, "v1", err))
	}
	if policy := n.run(t, "iptables", "-S", "FORWARD"); !strings.Contains(policy, "-P FORWARD DROP") {
		t.Errorf("the host no longer drops other forwarded traffic:\n%s", policy)
	}
}

func TestRolloutUndoAndDeletion(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	n.apply(web("v2"))
	n.awaitWeb("v2")
	n.kubectl("rollout", "undo", "deployment/web")
	n.awaitWeb("v1")
	n.kubectl("scale", "deployment/web", "--replicas=3")
	n.kubectl("wait", "deployment/web", "--for=jsonpath={.status.readyReplicas}=3")

	uids := strings.Fields(n.kubectl("get", "pods", "-o", "jsonpath={.items[*].metadata.uid}"))
	n.kubectl("delete", "deployment/web")
	n.awaitNoContainers(uids...)
	eventually(t, "the ReplicaSets and pods are collected", func() error {
		got, err := n.tryKubectl("", "get", "replicasets,pods", "-o", "name")
		return expect(got, "", err)
	})
}

func TestDeletingANamespaceRemovesItsContainers(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(web("v1"))
	n.awaitWeb("v1")
	uids := strings.Fields(n.kubectl("get", "pods", "-o", "jsonpath={.items[*].metadata.uid}"))
	n.kubectl("delete", "namespace", n.name)
	n.awaitNoContainers(uids...)
}

func TestCrashedContainerRestartsAndKeepsItsPreviousLog(t *testing.T) {
	t.Parallel()
	n := shared(t)
	n.apply(`
apiVersion: v1
kind: Pod
metadata: {name: phoenix}
spec:
  terminationGracePeriodSeconds: 0
  volumes: [{name: state, emptyDir: {}}]
  containers:
  - name: main
    image: ` + lab.Image + `
    volumeMounts: [{name: state, mountPath: /state}]
    command: [sh, -c, 'mkdir /state/crashed 2>/dev/null && echo first && exit 1; echo second; until [ -e /state/go ]; do sleep 0.1; done; echo third; sleep 600']
`)
	n.awaitPod("phoenix", "runs again", func(pod *corev1.Pod) bool { return isReady(pod) && pod.Status.ContainerStatuses[0].RestartCount == 1 })
	must(t, expect(n.kubectl("logs", "phoenix", "--previous"), "first", nil))

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	follow := n.kubectlCommand(ctx, "logs", "phoenix", "--follow")
	lines, err := follow.StdoutPipe()
	must(t, err)
	must(t, follow.Start())
	defer func() { cancel(); _ = follow.Wait() }()
	var line string
	_, err = fmt.Fscanln(lines, &line)
	must(t, expect(line, "second", err))
	n.kubectl("exec", "phoenix", "--", "touch", "/state/go")
	_, err = fmt.Fscanln(lines, &line)
	must(t, expect(line, "third", err))
}

func TestRecreatedPodIsANewPod(t *testing.T) {
	t.Parallel()
	n := shared(t)
	start := func() *corev1.Pod {
		n.kubectl("run", "twin", "--image="+lab.Image, "--", "sleep", "600")
		return n.awaitPod("twin", "is ready", isReady)
	}
	first := start()
	n.kubectl("delete", "pod/twin", "--force")
	second := start()
	if first.Status.ContainerStatuses[0].ContainerID == second.Status.ContainerStatuses[0].ContainerID {
		t.Error("the new pod took over the old pod's container")
	}
	n.awaitNoContainers(string(first.UID))
}

func TestMissingImageBacksOffWithAnEvent(t *testing.T) {
	t.Parallel()
	n := shared(t)
	// Nothing listens on this port of the lab host.
	n.kubectl("run", "lost", "--image=127.0.0.1:1/missing:1")
	n.awaitPod("lost", "backs off", func(pod *corev1.Pod) bool {
		statuses := pod.Status.ContainerStatuses
		return len(statuses) == 1 && statuses[0].State.Waiting != nil && statuses[0].State.Waiting.Reason == "ImagePullBackOff"
	})
	eventually(t, "an Event names the image", func() error {
		events, err := n.tryKubectl("", "get", "events", "--field-selector", "involvedObject.name=lost,type=Warning")
		if !strings.Contains(events, "127.0.0.1:1/missing:1") {
			return fmt.Errorf("the Events are %q (%w)", events, err)
		}
		return nil
	})
}
