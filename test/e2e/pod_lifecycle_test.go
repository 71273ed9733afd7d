package e2e

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestPodRestartsPromptlyAndThenBacksOff(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `
containers: [{name: app, args: ['echo x >> /v/runs; wc -l < /v/runs; exit 1'], volumeMounts: [{name: v, mountPath: /v}]}]
volumes: [{name: v, emptyDir: {medium: Memory}}]`)
	p.contains("the status", p.waiting("p", "CrashLoopBackOff"), "back-off")
	p.equal("the log of the last crash", p.logs("p", corev1.PodLogOptions{Previous: true}), "2")
	p.event("p", "BackOff")
}

func TestPodStartsAndStopsInOrder(t *testing.T) {
	p := newPodTest(t)
	dir, volume := p.hostDir()
	p.create("p", strings.NewReplacer("MOUNT", "volumeMounts: [{name: host, mountPath: /h}]", "VOLUME", volume).Replace(`
restartPolicy: OnFailure
initContainers:
- {name: flaky, args: ['echo init >> /h/log; test -e /h/once || ! touch /h/once'], MOUNT}
- name: one
  restartPolicy: Always
  args: ['trap "echo one down >> /h/log; exit" TERM; sleep 0.5; echo one up >> /h/log; sleep 999 & wait']
  startupProbe: {exec: {command: [grep, -q, one up, /h/log]}, timeoutSeconds: 20}
  MOUNT
- name: two
  restartPolicy: Always
  args: ['trap "sleep 0.5; echo two down >> /h/log; exit" TERM; sleep 999 & wait']
  lifecycle: {postStart: {exec: {command: [sh, -c, 'sleep 0.5; echo two hooked >> /h/log']}}}
  MOUNT
containers: [{name: app, args: [echo app >> /h/log], MOUNT}]
volumes: [VOLUME]`))
	p.equal("the phase", string(p.finished("p").Status.Phase), "Succeeded")
	p.equal("the order", p.sh(`cat "$1/log"`, dir), "init\ninit\none up\ntwo hooked\napp\ntwo down\none down")
}

func TestPodIsGivenItsGracePeriod(t *testing.T) {
	p := newPodTest(t)
	dir, volume := p.hostDir()
	pod := p.create("p", `
terminationGracePeriodSeconds: 13
containers:
- name: app
  image: `+p.image("quit:1", "STOPSIGNAL SIGUSR1\nVOLUME /anonymous")+`
  command: [sh, -c, 'trap "echo signal >> /h/log" USR1; touch /tmp/up; while :; do sleep 999 & wait; done']
  readinessProbe: {exec: {command: [cat, /tmp/up]}, timeoutSeconds: 20}
  lifecycle: {preStop: {exec: {command: [sh, -c, 'echo hook >> /h/log']}}}
  volumeMounts: [{name: host, mountPath: /h}]
volumes: [`+volume+`]`)
	anonymous := p.sh(`docker inspect -f '{{range .Mounts}}{{.Name}}{{end}}' "$1"`, podContainerID(p.ready("p")))
	began := time.Now()
	p.remove("p", nil)
	p.gone(pod)
	if took := time.Since(began); took < 13*time.Second {
		t.Errorf("it was killed after %s of 13s", took)
	}
	p.equal("what it saw", p.sh(`cat "$1/log"`, dir), "hook\nsignal")
	p.equal("the image's volume", p.sh(`docker volume ls -q -f "name=$1"`, anonymous), "")
}

func TestPodOfTheSameNameIsANewPod(t *testing.T) {
	p := newPodTest(t)
	const stubborn = `{terminationGracePeriodSeconds: 3600, containers: [{name: app, args: [sleep 9999]}]}`
	p.create("p", stubborn)
	first := p.ready("p")
	p.remove("p", nil)
	p.event("p", "Killing")
	p.remove("p", new(int64(0)))
	p.create("p", `containers: [{name: app}]`)
	if second := p.ready("p"); podContainerID(second) == podContainerID(first) {
		t.Error("the new pod has the old one's container")
	}
	p.gone(first)
}

func TestPodProbesNeedNoToolsInTheImage(t *testing.T) {
	p := newPodTest(t)
	image := p.ns + "/bare:1"
	p.sh(`tar -C /bin -ch busybox | docker import - "$1"`, image)
	p.create("p", `
terminationGracePeriodSeconds: 1
readinessGates: [{conditionType: example.com/go}]
containers:
- name: app
  image: `+image+`
  command: [/busybox, httpd, -f, -p, "8080", -h, /v]
  ports: [{name: web, containerPort: 8080}]
  startupProbe: {tcpSocket: {port: web}, failureThreshold: 30}
  readinessProbe: {httpGet: {port: web, path: /ready}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}
  livenessProbe: {httpGet: {port: web, host: 127.0.0.1, path: /alive}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 20}
  volumeMounts: [{name: v, mountPath: /v}]
volumes: [{name: v, configMap: {name: site}}]`)
	p.setConfigMap("site", map[string]string{"ready": "", "alive": ""})
	p.await("p", "held by its gate", func(pod *corev1.Pod) bool {
		return podCondition(pod, corev1.PodReady).Reason == "ReadinessGatesNotReady"
	})
	p.patch("p", `status: {conditions: [{type: example.com/go, status: "True"}]}`, "status")
	p.ready("p")

	p.setConfigMap("site", map[string]string{"alive": ""})
	p.await("p", "unready but alive", func(pod *corev1.Pod) bool { return !isReady(pod) && podFirst(pod).RestartCount == 0 })
	p.event("p", "Unhealthy", "Readiness", "404")
	p.setConfigMap("site", nil)
	p.await("p", "restarted", func(pod *corev1.Pod) bool { return podFirst(pod).RestartCount > 0 })
}

func TestPodProbeCannotReachTheHostsLoopback(t *testing.T) {
	p := newPodTest(t)
	p.create("service", `{hostNetwork: true, containers: [{name: app, args: ['httpd -p 127.0.0.1:18098; IDLE'], readinessProbe: {tcpSocket: {host: 127.0.0.1, port: 18098}}}]}`)
	p.ready("service")
	p.create("p", `containers: [{name: app, readinessProbe: {tcpSocket: {host: 127.0.0.1, port: 18098}, periodSeconds: 1}}]`)
	p.event("p", "Unhealthy", "connection refused")
}

func TestPodProbeThatHangsFailsAndIsKilled(t *testing.T) {
	p := newPodTest(t)
	// Process 1 here reaps nothing.
	p.create("p", `
terminationGracePeriodSeconds: 1
containers:
- name: app
  args: [exec sleep 9999]
  readinessProbe: {exec: {command: [sh, -c, 'test -e /tmp/enough || { echo >> /tmp/tries; sleep 777; false; }']}, periodSeconds: 1}`)
	p.event("p", "Unhealthy", "timed out")
	p.awaitExec("p", `test $(wc -l < /tmp/tries) -ge 4 && touch /tmp/enough && echo done`, "done")
	p.ready("p")
	p.equal("what is left of the probes", p.exec("p", `ps -o comm | grep -c sleep`), "1")
}

func TestPodHookThatFailsEndsItsContainer(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `
restartPolicy: Never
terminationGracePeriodSeconds: 1
containers: [{name: app, args: [sleep 9999], lifecycle: {postStart: {exec: {command: [sh, -c, 'echo no; exit 1']}}}}]`)
	p.equal("the phase", string(p.finished("p").Status.Phase), "Failed")
	p.event("p", "FailedPostStartHook", "no")
}

func TestPodHooksCallAndSleep(t *testing.T) {
	p := newPodTest(t)
	p.create("server", `containers: [{name: app, args: ['httpd -f -vv -h /etc & IDLE'], readinessProbe: {tcpSocket: {port: 80}}}]`)
	pod := p.create("p", strings.ReplaceAll(`
containers:
- {name: calls, lifecycle: {postStart: {httpGet: {host: SERVER, port: 80, path: /started}}, preStop: {httpGet: {host: SERVER, port: 80, path: /stopping}}}}
- {name: sleeps, lifecycle: {postStart: {sleep: {seconds: 1}}, preStop: {sleep: {seconds: 4}}}}`, "SERVER", p.ready("server").Status.PodIP))
	p.ready("p")
	began := time.Now()
	p.remove("p", nil)
	p.gone(pod)
	if took := time.Since(began); took < 4*time.Second {
		t.Errorf("it stopped after %s of a sleep of 4s", took)
	}
	p.contains("the server's log", p.logs("server", corev1.PodLogOptions{}), "url:/started", "url:/stopping")
}

func TestPodRunsWithTheHandlerOfItsRuntimeClass(t *testing.T) {
	p := newPodTest(t)
	for name, handler := range map[string]string{"known": "runc", "unknown": "no-such-runtime"} {
		class := &nodev1.RuntimeClass{Name: p.ns + "-" + name, Handler: handler}
		_, err := p.client.NodeV1().RuntimeClasses().Create(t.Context(), class, metav1.CreateOptions{})
		p.must(err)
		p.create(name, "{runtimeClassName: "+class.Name+", containers: [{name: app}]}")
	}
	p.ready("known")
	p.event("unknown", "FailedCreatePodSandBox", "no-such-runtime")
}

func TestPodTakesANewImageAndADebugger(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app}]`)
	before := p.ready("p")
	p.patch("p", "spec: {containers: [{name: app, image: '"+p.image("next:2", "ENV VERSION=2")+"'}]}")
	p.equal("the address", p.restarted("p", 1).Status.PodIP, before.Status.PodIP)
	p.equal("the version", p.exec("p", "echo $VERSION"), "2")

	p.patch("p", `spec: {ephemeralContainers: [{name: debug, image: "busybox:lab", targetContainerName: app, command: [ps]}]}`, "ephemeralcontainers")
	p.await("p", "debugged", func(pod *corev1.Pod) bool {
		return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Terminated != nil && isReady(pod)
	})
	p.contains("the debugger's view", p.logs("p", corev1.PodLogOptions{Container: "debug"}), "sleep 9999")
}

func TestPodOutlivesTheDockerCommand(t *testing.T) {
	p := newPodTest(t)
	dir, volume := p.hostDir()
	const sandbox = `$(docker ps -q -f "label=io.kubernetes.pod.uid=$1" -f label=io.kubernetes.container.name=POD)`
	abuses := map[string]string{
		"removed":           `docker rm -f "$2"`,
		"sandbox-removed":   "docker rm -f " + sandbox,
		"sandbox-restarted": "docker restart " + sandbox,
	}
	for name := range abuses {
		p.create(name, `containers: [{name: app, args: ['httpd -h /etc; IDLE'], readinessProbe: {httpGet: {port: 80, path: /passwd}}}]`)
	}
	for name, abuse := range abuses {
		pod := p.ready(name)
		p.sh(abuse+" || true", string(pod.UID), podContainerID(pod)) // The agent may remove it first.
		p.restarted(name, 1)
	}
	p.sh(`docker pause "$1"`, podContainerID(p.ready("removed")))
	p.awaitExec("removed", "echo awake", "awake")

	p.create("once", `
restartPolicy: OnFailure
containers: [{name: a, args: [echo ran >> /h/log], volumeMounts: [{name: host, mountPath: /h}]}, {name: b}]
volumes: [`+volume+`]`)
	pod := p.await("once", "half done", func(pod *corev1.Pod) bool {
		return podFirst(pod).State.Terminated != nil && pod.Status.ContainerStatuses[1].Ready
	})
	p.sh(`docker rm "$1"; docker kill "${2#docker://}"`, podContainerID(pod), pod.Status.ContainerStatuses[1].ContainerID)
	p.await("once", "running b again", func(pod *corev1.Pod) bool { return pod.Status.ContainerStatuses[1].RestartCount == 1 })
	p.equal("the runs of a", p.sh(`cat "$1/log"`, dir), "ran")
}
