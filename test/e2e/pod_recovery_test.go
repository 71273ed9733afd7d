package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

// A podDocker stands between an agent and its host's Docker, and loses things on request.
type podDocker struct {
	env string
	// loseReplies is the number of creates and starts that will succeed unbeknown to the agent.
	loseReplies atomic.Int32
	deaf        atomic.Bool
	sizeScans   atomic.Int32
}

func startPodDocker(t *testing.T, host *lab.Host) *podDocker {
	socket := filepath.Join(t.TempDir(), "s")
	l, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	d := &podDocker{env: "DOCKER_HOST=unix://" + socket}
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "docker"
			if r.In.URL.Query().Has("size") || strings.HasSuffix(r.In.URL.Path, "/stats") {
				d.sizeScans.Add(1)
			}
			if d.deaf.Load() && strings.HasSuffix(r.In.URL.Path, "/events") {
				r.Out.URL.RawQuery = `filters={"label":{"none":true}}`
			}
		},
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			pid, err := host.InitPID()
			if err != nil {
				return nil, err
			}
			return new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/%d/root/run/docker.sock", pid))
		}},
		ModifyResponse: func(r *http.Response) error {
			path := r.Request.URL.Path
			if strings.Contains(path, "/containers/") && (strings.HasSuffix(path, "/create") || strings.HasSuffix(path, "/start")) && d.loseReplies.Add(-1) >= 0 {
				return errors.New("lost")
			}
			return nil
		},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
		ErrorLog:     log.New(io.Discard, "", 0),
	}
	server := &http.Server{Handler: proxy}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return d
}

// A podCluster is a cluster of one test's own, whose agent reaches Docker through a podDocker.
type podCluster struct {
	*podTest
	docker *podDocker
}

func newPodCluster(t *testing.T) podCluster {
	c := ownHost(t)
	docker, wrapper := startPodDocker(t, c.Host), filepath.Join(t.TempDir(), "wherry")
	must(t, os.WriteFile(wrapper, fmt.Appendf(nil, "#!/bin/sh\n%s exec %s \"$@\"\n", docker.env, c.binary), 0o755))
	c.binary = wrapper
	c.up(t)
	return podCluster{podTestIn(c.namespace(t)), docker}
}

func (c podCluster) start() { c.space.up(c.T) }

func (c podCluster) kill() {
	c.must(c.space.process.Signal(syscall.SIGKILL))
	_ = c.space.process.Wait(c.Context()) // It reports the signal.
}

// The steps share a cluster of their own, since each takes its agent or its Docker away.
func TestPodsSurviveTheirAgentAndTheirDocker(t *testing.T) {
	t.Parallel()
	c := newPodCluster(t)
	p := c.podTest
	dir, volume := p.hostDir()
	counted := func(name, script string) string {
		return fmt.Sprintf(`{name: %s, args: ['echo x >> /h/%[1]s; %s'], volumeMounts: [{name: host, mountPath: /h}]}`, name, script)
	}
	runs := func(name string) string { return p.sh(`wc -l < "$1/$2"`, dir, name) }
	stranger := p.sh(`docker run -d --network none --restart always -l io.kubernetes.pod.uid=1 -l wherry.dev/owner=another "$1" sh -c "$2"`, lab.Image, podIdle)

	t.Log("Docker does what it is asked, and its replies are lost")
	c.docker.loseReplies.Store(1000)
	p.create("lost", `{restartPolicy: Never, containers: [`+counted("lost", "true")+`], volumes: [`+volume+`]}`)
	p.eventually("a few replies to be lost", func() (bool, string) { return c.docker.loseReplies.Load() < 998, "" })
	c.docker.loseReplies.Store(0)
	p.equal("the phase", string(p.finished("lost").Status.Phase), "Succeeded")
	p.equal("its runs", runs("lost"), "1")

	t.Log("Docker hangs, and has lost the sandbox's image")
	p.eventually("the image to be unused", func() (bool, string) {
		said := p.sh(`docker rmi $(docker images -q wherry.dev/sandbox) 2>&1 || true`)
		return strings.Contains(said, "Deleted"), said
	})
	p.sh(`kill -STOP $(cat /run/docker.pid)`)
	p.create("patient", `{restartPolicy: Never, containers: [`+counted("patient", "true")+`], volumes: [`+volume+`]}`)
	p.sh(`sleep 1; kill -CONT $(cat /run/docker.pid)`)
	p.equal("the phase and runs", string(p.finished("patient").Status.Phase)+runs("patient"), "Succeeded1")

	t.Log("The agent is killed")
	p.setConfigMap("c", map[string]string{"k": "before"})
	p.create("web", `
initContainers: [`+counted("init", "true")+`]
containers:
- name: app
  args: ['echo x >> /disk/starts; httpd -h /c; IDLE']
  startupProbe: {exec: {command: [sh, -c, 'echo x >> /disk/startups']}, timeoutSeconds: 20}
  readinessProbe: {httpGet: {port: 80, path: /k}, timeoutSeconds: 20}
  volumeMounts: [{name: c, mountPath: /c}, {name: disk, mountPath: /disk, subPath: sub}]
volumes: [{name: c, configMap: {name: c}}, {name: disk, emptyDir: {}}, `+volume+`]`)
	p.create("job", `{restartPolicy: Never, containers: [`+counted("job", "IDLE")+`], volumes: [`+volume+`]}`)
	p.create("leaving", `{terminationGracePeriodSeconds: 5, containers: [{name: app, args: [sleep 9999]}]}`)
	before, job, leaving := p.ready("web"), p.ready("job"), p.ready("leaving")
	p.remove("leaving", nil)
	c.kill()
	p.equal("the pod's answer meanwhile", p.sh(`busybox wget -qO- "http://$1/k"`, before.Status.PodIP), "before")
	p.sh(`docker rm -f "$1"`, podContainerID(job))
	c.start()
	p.equal("the removed job", podFirst(p.finished("job")).State.Terminated.Reason, "ContainerStatusUnknown")
	p.equal("its runs", runs("job"), "1")
	p.gone(leaving)
	p.setConfigMap("c", map[string]string{"k": "after"})
	p.awaitExec("web", "cat /c/k; wc -l < /disk/startups", "after1")
	// The same version means that nothing was written, and so that the pod never turned unready.
	p.equal("the adopted pod's version", p.ready("web").ResourceVersion, before.ResourceVersion)

	t.Log("Docker restarts")
	nodeIs := func(ready corev1.ConditionStatus) {
		p.eventually("the node's readiness to be "+string(ready), func() (bool, string) {
			node, err := p.client.CoreV1().Nodes().Get(t.Context(), p.host.Name(), metav1.GetOptions{})
			return err == nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status == ready
			}), fmt.Sprint(err, node.Status.Conditions)
		})
	}
	p.sh(`pid=$(cat /run/docker.pid); cat /proc/$pid/cmdline > /run/dockerd.args; kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done`)
	nodeIs(corev1.ConditionFalse)
	p.sh(`xargs -0 setsid -f < /run/dockerd.args > /dev/null 2>&1`)
	nodeIs(corev1.ConditionTrue)
	again := func(since *corev1.Pod) *corev1.Pod {
		return p.await("web", "ready again", func(pod *corev1.Pod) bool { return isReady(pod) && podContainerID(pod) != podContainerID(since) })
	}
	before = again(before)

	t.Log("The power is cut")
	p.must(p.host.PowerOff(t.Context()))
	p.must(p.host.PowerOn(t.Context()))
	c.start()
	web := again(before)
	p.equal("its volumes", p.exec("web", "wc -l < /disk/starts; cat /c/k"), "3\nafter")
	p.equal("the runs of init, job and lost", runs("init")+runs("job")+runs("lost"), "311")
	p.remove("web", nil)
	p.gone(web)
	p.equal("another's container runs", p.sh(`docker inspect -f '{{.State.Running}}' "$1"`, stranger), "true")
}

func TestPodThatUsesMostIsEvictedUnderPressure(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t, "--evict-below", "memory=100Ti")
	p := podTestIn(c.namespace(t))
	p.eventually("the node reports pressure", func() (bool, string) {
		said := p.space.kubectl("get", "nodes", "-o", `jsonpath={..conditions[?(@.type=="MemoryPressure")].status}`)
		return said == "True", said
	})
	p.create("best-effort", `containers: [{name: app}]`)
	p.contains("the rejection", p.finished("best-effort").Status.Message, "MemoryPressure")

	p.create("small", `containers: [{name: app, resources: {requests: {cpu: 1m}}}]`)
	p.create("large", `containers: [{name: app, args: ['dd if=/dev/zero of=/dev/shm/f bs=1M count=40; IDLE'], resources: {requests: {cpu: 1m}}}]`)
	large := p.finished("large")
	p.contains("the status", large.Status.Reason+large.Status.Message, "Evicted", "low on resource: memory")
	p.equal("the disruption", podCondition(large, corev1.DisruptionTarget).Reason, corev1.PodReasonTerminationByKubelet)
	p.ready("small")
}

func TestAFullDiskCostsPulledImagesAndThePodThatWroteMost(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	p := podTestIn(c.namespace(t))
	pulled := c.pushToOwnRegistry(t, "idle:1")
	p.output("puller", `containers: [{name: app, image: "`+pulled+`", command: ["true"]}]`)
	puller := p.finished("puller")
	p.remove("puller", nil)
	p.gone(puller)
	built := p.image("built:1", "ENV BY=hand")
	nodeSays := func(path, want string, holds bool) {
		p.eventually("the node's "+path, func() (bool, string) {
			said := p.space.kubectl("get", "nodes", "-o", "jsonpath={.items[0].status."+path+"}")
			return strings.Contains(said, want) == holds, said
		})
	}
	nodeSays("images", pulled, true)
	nodeSays("images", built, true)
	nodeSays(`conditions[?(@.type=="PIDPressure")].status`, "False", true)
	p.create("small", `containers: [{name: app}]`)
	p.create("large", `containers: [{name: app, args: ['dd if=/dev/zero of=/f bs=1M count=40; touch /done; IDLE'], readinessProbe: {exec: {command: [cat, /done]}}}]`)
	p.ready("small")
	p.ready("large")

	p.must(c.process.Signal(syscall.SIGTERM))
	p.must(c.process.Wait(t.Context()))
	c.up(t, "--evict-below", "ephemeral-storage=100Ti")
	large := p.finished("large")
	p.contains("the status", large.Status.Reason+large.Status.Message, "Evicted", "low on resource: ephemeral-storage")
	nodeSays(`conditions[?(@.type=="DiskPressure")].status`, "True", true)
	nodeSays("images", pulled, false)
	p.sh(`docker inspect "$1"`, built)
	p.ready("small")
}
