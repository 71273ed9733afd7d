package e2e

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/podinfo"
)

func TestPodCommandMeetsEntrypoint(t *testing.T) {
	p := newPodTest(t)
	image := p.image("echo:1", "ENV A=x=y B=image C=kept\nENTRYPOINT [\"echo\", \"E\"]\nCMD [\"C\"]")
	p.create("p", strings.ReplaceAll(`
restartPolicy: Never
containers:
- {name: neither, image: IMAGE, command: [], args: []}
- {name: command, image: IMAGE, command: [echo, X]}
- {name: args, image: IMAGE, args: ["Y"]}
- {name: both, image: IMAGE, command: [echo, X], args: [$(FOO), $$(FOO), $(NOPE), "${FOO}", $(A)], env: [{name: FOO, value: bar}]}
- {name: env, image: IMAGE, command: [sh, -c, 'echo $A $B $C $PWD'], workingDir: /www, env: [{name: B, value: pod}]}`, "IMAGE", image))
	p.finished("p")
	for name, want := range map[string]string{
		"neither": "E C", "command": "X", "args": "E Y", "both": "X bar $(FOO) $(NOPE) ${FOO} $(A)", "env": "x=y pod kept /www",
	} {
		p.equal(name, p.logs("p", corev1.PodLogOptions{Container: name}), want)
	}
}

func TestPodKnowsItsAddressAndNames(t *testing.T) {
	p := newPodTest(t)
	service, err := p.client.CoreV1().Services(p.ns).Create(t.Context(), &corev1.Service{
		Name: "my-db", Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 5432}}},
	}, metav1.CreateOptions{})
	p.must(err)
	got := p.output("p", `
hostname: one
subdomain: set
hostAliases: [{ip: 192.0.2.7, hostnames: [alias]}]
dnsConfig: {options: [{name: ndots, value: "2"}]}
initContainers:
- name: init
  args: [echo $POD $HOST]
  env: [{name: POD, valueFrom: {fieldRef: {fieldPath: status.podIP}}}, {name: HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
containers:
- name: app
  args: ['hostname; hostname -f; cat /etc/hosts /etc/resolv.conf; env; cd /var/run/secrets/kubernetes.io/serviceaccount; test -s token -a -s ca.crt && cat namespace']`)
	pod := p.finished("p")
	p.equal("the addresses", p.logs("p", corev1.PodLogOptions{Container: "init"}), pod.Status.PodIP+" "+p.host.Addr().String())
	p.contains("the log", got, "one\none.set."+p.ns+".svc.cluster.local\n", pod.Status.PodIP+"\tone.set.", "192.0.2.7\talias",
		"search "+p.ns+".svc.cluster.local", "options ndots:2", "KUBERNETES_SERVICE_PORT=443", "MY_DB_SERVICE_HOST="+service.Spec.ClusterIP, "\n"+p.ns)
}

func TestPodSharesNamespacesOnlyOnRequest(t *testing.T) {
	p := newPodTest(t)
	const script = `containers: [{name: app, args: ['hostname; for n in net ipc pid; do readlink /proc/self/ns/$n; done']}]`
	host := p.sh(`hostname; for n in net ipc pid; do readlink /proc/self/ns/$n; done`)
	p.equal("with the host's namespaces", p.output("host", "hostNetwork: true\nhostIPC: true\nhostPID: true\n"+script), host)
	for line := range strings.Lines(p.output("own", script)) {
		if strings.Contains(host+"\n", line) {
			t.Errorf("an ordinary pod has the host's %s", line)
		}
	}
	// The sandbox is process 1, and must reap the orphan.
	p.equal("with shared processes", p.output("shared", `
shareProcessNamespace: true
containers: [{name: app, args: ['cat /proc/1/comm; (sleep 0.1 &); sleep 1; ps -o stat | grep -c Z || true']}]`), "idle\n0")
}

func TestPodWaitsForItsConfigMapAndSaysSo(t *testing.T) {
	p := newPodTest(t)
	p.create("env", `containers: [{name: app, envFrom: [{configMapRef: {name: late}}]}]`)
	p.create("volume", `{containers: [{name: app, volumeMounts: [{name: v, mountPath: /v}]}], volumes: [{name: v, configMap: {name: late}}]}`)
	p.create("optional", `containers: [{name: app, envFrom: [{configMapRef: {name: late, optional: true}}]}]`)
	p.ready("optional")
	p.contains("the status", p.waiting("env", "CreateContainerConfigError"), `configmap "late" not found`)
	p.event("env", "Failed", `"late"`)
	p.event("volume", "FailedMount", `"late"`)
	p.setConfigMap("late", map[string]string{"A": "1"})
	p.ready("env")
	p.ready("volume")
	p.equal("the variable", p.exec("env", "echo $A"), "1")
}

func TestPodSecurityContext(t *testing.T) {
	p := newPodTest(t)
	got := p.output("confined", `
securityContext:
  {runAsUser: 1000, runAsGroup: 3000, fsGroup: 2000, supplementalGroups: [4000], sysctls: [{name: net.ipv4.tcp_fin_timeout, value: "17"}]}
containers:
- name: app
  securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}
  args: ['id -u; id -G; cat /proc/sys/net/ipv4/tcp_fin_timeout /proc/self/status; touch /tmp/x 2>&1; touch /v/x; stat -c %g /v/x']
  volumeMounts: [{name: v, mountPath: /v}]
volumes: [{name: v, emptyDir: {}}]`)
	p.contains("the log", got, "1000\n3000 2000 4000\n17\n", "CapBnd:\t0000000000000400", "NoNewPrivs:\t1", "Seccomp:\t2", "Read-only file system", "\n2000")
	p.contains("the log", p.output("unconfined", `
containers: [{name: app, args: [cat /proc/self/status], securityContext: {seccompProfile: {type: Unconfined}}}]`), "Seccomp:\t0")

	p.create("root", `{securityContext: {runAsNonRoot: true}, containers: [{name: app}]}`)
	p.contains("the status", p.waiting("root", "CreateContainerConfigError"), "image will run as root")
}

func TestPodIsRejectedByName(t *testing.T) {
	p := newPodTest(t)
	p.create("holder", `containers: [{name: app, ports: [{containerPort: 80, hostPort: 18099}]}]`)
	p.ready("holder")
	for name, tc := range map[string]struct{ spec, want string }{
		"large":     {`containers: [{name: app, resources: {requests: {cpu: 9000}}}]`, "OutOfcpu"},
		"port":      {`containers: [{name: app, ports: [{containerPort: 80, hostPort: 18099}]}]`, "hostPort 18099"},
		"selector":  {`{nodeSelector: {no: such}, containers: [{name: app}]}`, "NodeAffinity"},
		"sysctl":    {`{securityContext: {sysctls: [{name: kernel.msgmax, value: "1"}]}, containers: [{name: app}]}`, "sysctls{kernel.msgmax}"},
		"userspace": {`{hostUsers: false, containers: [{name: app}]}`, "spec.hostUsers"},
	} {
		// The server may know already that no node can do it.
		_, err := p.pods().Create(t.Context(), p.build(name, tc.spec), metav1.CreateOptions{})
		said := fmt.Sprint(err)
		if err == nil {
			status := p.finished(name).Status
			said = status.Reason + status.Message
		}
		p.contains("the answer to "+name, said, tc.want)
	}
}

// podLimits prints the CPU quota and the memory limit under either version of cgroups.
const podLimits = `cd /sys/fs/cgroup; if [ -e cpu.max ]; then cut -d' ' -f1 cpu.max; cat memory.max; else cat cpu*/cpu.cfs_quota_us | uniq; cat memory/memory.limit_in_bytes; fi`

func TestPodIsResizedInPlace(t *testing.T) {
	p := newPodTest(t)
	resize := func(name, resources string) {
		p.patch(name, "spec: {containers: [{name: app, resources: {requests: "+resources+", limits: "+resources+"}}]}", "resize")
	}
	p.create("p", `containers: [{name: app, resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}], resources: {limits: {cpu: 300m, memory: 32Mi}}}]`)
	before := p.ready("p")
	p.equal("the class", string(before.Status.QOSClass), "Guaranteed")
	p.equal("the limits", p.exec("p", podLimits), "30000\n33554432")

	resize("p", "{cpu: 200m}")
	after := p.await("p", "resized", func(pod *corev1.Pod) bool { return podFirst(pod).Resources.Limits.Cpu().MilliValue() == 200 })
	p.equal("the container", podContainerID(after), podContainerID(before))
	p.equal("the limits", p.exec("p", podLimits), "20000\n33554432")

	resize("p", "{memory: 64Mi}")
	p.restarted("p", 1)
	p.equal("the limits", p.exec("p", podLimits), "20000\n67108864")

	resize("p", "{cpu: 9000}")
	p.await("p", "too large", func(pod *corev1.Pod) bool { return podCondition(pod, corev1.PodResizePending).Reason == "Infeasible" })
	p.equal("the limits", p.exec("p", podLimits), "20000\n67108864")

	p.create("open", `containers: [{name: app, resources: {requests: {cpu: 10m}}}]`)
	p.ready("open")
	p.patch("open", "spec: {containers: [{name: app, resources: {limits: {cpu: 100m, memory: 32Mi}}}]}", "resize")
	p.awaitExec("open", podLimits, "10000\n33554432")

	p.output("beyond", `containers: [{name: app, args: ["true"], resources: {requests: {cpu: 1m}, limits: {cpu: 999}}}]`)
}

func TestPodEndsWithItsReason(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `
restartPolicy: Never
containers:
- {name: a-message, args: [echo -n bye > /tmp/end], terminationMessagePath: /tmp/end, securityContext: {runAsUser: 1000}}
- {name: b-fallback, args: [echo -n broken; exit 3], terminationMessagePolicy: FallbackToLogsOnError}
- {name: c-missing, image: "busybox:lab", command: [/none]}
- {name: d-memory, args: ['exec dd if=/dev/zero of=/dev/null bs=200M'], resources: {limits: {memory: 48Mi}}}`)
	pod := p.finished("p")
	for n, want := range []string{"0 Completed bye", "3 Error broken", "128 StartError", "137 OOMKilled"} {
		end := pod.Status.ContainerStatuses[n].State.Terminated
		p.contains(pod.Status.ContainerStatuses[n].Name, fmt.Sprint(end.ExitCode, " ", end.Reason, " ", end.Message), want)
	}
	p.equal("the phase", string(pod.Status.Phase), "Failed")

	p.create("late", `{activeDeadlineSeconds: 1, terminationGracePeriodSeconds: 1, containers: [{name: app}]}`)
	p.equal("the reason", p.await("late", "failed", podinfo.Ended).Status.Reason, "DeadlineExceeded")
}

func TestPodReportsTheUserOfItsImage(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `{securityContext: {supplementalGroups: [7]}, containers: [{name: app, image: `+p.image("app:1", "USER nobody")+`, command: [sh, -c, 'IDLE']}]}`)
	user := podFirst(p.ready("p")).User
	if want := (&corev1.LinuxContainerUser{UID: 65534, GID: 65534, SupplementalGroups: []int64{7, 65534}}); user == nil || !reflect.DeepEqual(user.Linux, want) {
		t.Errorf("the user is %v, want %v", user, want)
	}
}
