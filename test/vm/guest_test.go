//go:build vm

package vm_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestDebianAsItComes(t *testing.T) {
	h := boot(t, "trixie")
	h.start()
	h.step("privileged", privileged)
	h.step("AppArmor", appArmor)
	h.step("the service", service)
	h.step("reboot", reboot)
	limitsUnderEachDriver(h, "2")
	h.step("join", join)
	h.step("removal", removal)
}

// This takes Debian 12, since the kernel of 13 has no memory controller for cgroup v1.
func TestCgroupV1(t *testing.T) {
	h := boot(t, "bookworm", "systemd.unified_cgroup_hierarchy=0")
	h.start()
	limitsUnderEachDriver(h, "1")
}

func privileged(h *host) {
	const script = `args: ['test -b /dev/vda && echo devices; mount -t tmpfs x /host 2>/dev/null && echo mounts; touch /host/$NAME']`
	h.create("privileged", `
restartPolicy: Never
volumes: [{name: host, hostPath: {path: /srv/shared}}, {name: scratch, emptyDir: {}}]
containers:
- {name: plain, `+script+`, volumeMounts: [{name: scratch, mountPath: /host}]}
- name: strong
  `+script+`
  env: [{name: NAME, value: marker}]
  securityContext: {privileged: true}
  volumeMounts: [{name: host, mountPath: /host, mountPropagation: Bidirectional}]`)
	h.ended("privileged")
	h.equal("a plain container", h.log("privileged", "plain"), "")
	h.equal("a privileged one", h.log("privileged", "strong"), "devices\nmounts")
	h.equal("its mount, on the host", h.sh("findmnt -no FSTYPE /srv/shared; ls /srv/shared"), "tmpfs\nmarker")
}

func appArmor(h *host) {
	h.sh(`echo 'profile no-writing flags=(attach_disconnected) { file, network, signal, deny /forbidden w, }' | apparmor_parser --replace`)
	const script = `args: ['cat /proc/self/attr/current; touch /forbidden 2>/dev/null || echo denied']`
	h.create("apparmor", `
restartPolicy: Never
containers:
- {name: default, `+script+`}
- {name: own, `+script+`, securityContext: {appArmorProfile: {type: Localhost, localhostProfile: no-writing}}}
- {name: none, `+script+`, securityContext: {appArmorProfile: {type: Unconfined}}}`)
	h.ended("apparmor")
	h.equal("by default", h.log("apparmor", "default"), "docker-default (enforce)")
	h.equal("with a profile", h.log("apparmor", "own"), "no-writing (enforce)\ndenied")
	if got := h.log("apparmor", "none"); !strings.Contains(got, "unconfined") {
		h.Errorf("unconfined: got %q", got)
	}
}

// limitsUnderEachDriver changes Docker's driver under the running agent.
func limitsUnderEachDriver(h *host, version string) {
	for _, driver := range []string{"systemd", "cgroupfs"} {
		h.step("limits under "+driver, func(h *host) {
			want, ask := version+" "+driver, `docker info --format '{{.CgroupVersion}} {{.CgroupDriver}}'`
			if h.sh(ask) != want {
				h.sh(`echo '{"exec-opts": ["native.cgroupdriver=` + driver + `"]}' >/etc/docker/daemon.json; systemctl restart docker`)
			}
			h.equal("Docker's cgroups", h.sh(ask), want)
			limits(h, driver, version)
			lackOfMemory(h, driver+"-greedy")
		})
	}
}

// lackOfMemory has several containers die as they start, since Docker misses the cause only now and then.
func lackOfMemory(h *host, pod string) {
	spec := "restartPolicy: Never\ncontainers:"
	for n := range 8 {
		spec += fmt.Sprintf("\n- {name: c%d, args: ['exec dd if=/dev/zero of=/dev/null bs=200M count=1'], resources: {limits: {memory: 64Mi}}}", n)
	}
	h.create(pod, spec)
	ids := ""
	for _, s := range h.ended(pod).Status.ContainerStatuses {
		h.equal("the end of "+s.Name, s.State.Terminated.Reason, "OOMKilled")
		ids += " " + strings.TrimPrefix(s.ContainerID, "docker://")
	}
	h.Log("Docker's own verdicts:", strings.Fields(h.sh(`docker inspect --format '{{.State.OOMKilled}}'`+ids)))
	h.remove(pod)
}

// limits has its busy container sync, since cgroup v1 charges nobody for writes that the kernel makes later.
func limits(h *host, pod, version string) {
	h.create(pod, `
containers:
- {name: busy, args: ['dd if=/dev/zero of=/file bs=64k count=16 conv=fsync; while :; do :; done'], resources: {limits: {cpu: 300m, memory: 64Mi}}}`)
	defer h.remove(pod)
	statuses := h.await(pod, "runs", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning }).Status.ContainerStatuses
	h.equal("the kernel's limits", h.sh(`docker exec `+strings.TrimPrefix(statuses[0].ContainerID, "docker://")+` sh -c 'cd /sys/fs/cgroup
		echo $(cat cpu.max memory.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us memory/memory.limit_in_bytes 2>/dev/null)'`), "30000 100000 67108864")

	wanted := []string{"cpu_cfs_throttled_periods_total", "memory_working_set_bytes"}
	// On v1, a kernel may count a disk's bytes only once some cgroup has a limit on it.
	if version == "2" {
		wanted = append(wanted, "fs_writes_bytes_total")
	}
	h.eventually("the busy container is measured and throttled", func() error {
		text, err := h.client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes/guest/proxy/metrics/cadvisor").DoRaw(h.Context())
		for _, series := range wanted {
			if err == nil && !regexp.MustCompile(`container_`+series+`\{container="busy".*pod="`+pod+`"\} [1-9]`).Match(text) {
				err = fmt.Errorf("%s is missing or 0 in:\n%s", series, text)
			}
		}
		return err
	})
}

// keeper counts its starts in a claim, and serves the count.
const keeper = `
volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
containers:
- name: app
  args: ['echo start >>/data/index.html; exec httpd -f -p 8080 -h /data']
  ports: [{containerPort: 8080, hostPort: 8080}]
  volumeMounts: [{name: data, mountPath: /data}]`

func (h *host) awaitStarts(want int) {
	h.Helper()
	h.eventually("the pod answers", func() error {
		got, err := h.guest.Run(h.Context(), nil, "busybox wget -qO- 10.0.2.15:8080")
		if err == nil && strings.Count(got, "start") != want {
			err = fmt.Errorf("got %q, want %d starts", got, want)
		}
		return err
	})
}

func service(h *host) {
	h.sh(`echo '{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
		"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}}' | wherry kubectl create --validate=false -f -`)
	h.create("keeper", keeper)
	h.awaitStarts(1)
	h.sh("systemctl stop wherry")
	h.equal("the stop", h.sh("systemctl show --value -p Result wherry"), "success")
	h.awaitStarts(1)
	h.sh("echo 'nodeLabels: {from: file}' >>/etc/wherry/config.yaml; systemctl start wherry")
	h.awaitReady()

	// An upgrade restarts the service and keeps the settings.
	const process = "systemctl show --value -p MainPID wherry"
	before := h.sh(process)
	h.sh("dpkg --install wherry.deb")
	if h.awaitReady(); h.sh(process) == before {
		h.Error("the old version still runs after an upgrade")
	}
	h.awaitStarts(1)
	h.equal("huge pages", h.sh("grep THP_enabled /proc/$("+process+")/status"), "THP_enabled:\t0")
	node, err := h.client.CoreV1().Nodes().Get(h.Context(), "guest", metav1.GetOptions{})
	h.must(err)
	h.equal("the label from the config file", node.Labels["from"]+h.sh("grep -c from: /etc/wherry/config.yaml"), "file1")
}

func reboot(h *host) {
	h.must(h.guest.Reboot(h.Context()))
	h.awaitReady()
	h.awaitStarts(2)
}

// join has the unit join a server that runs beside it.
func join(h *host) {
	h.sh(`systemctl stop wherry
		systemd-run --quiet --unit server --setenv HOME=/root wherry up --no-agent`)
	h.eventually("a token is made", func() error {
		_, err := h.guest.Run(h.Context(), nil, `token=$(wherry token create); printf 'token: %s\nnodeName: joined\ndataDir: /var/lib/joined\n' "$token" >/etc/wherry/config.yaml`)
		return err
	})
	h.sh(`echo 'WHERRY_COMMAND="join https://10.0.2.15:6443"' >/etc/default/wherry; systemctl start wherry`)
	h.awaitReady()
	_, err := h.client.CoreV1().Nodes().Get(h.Context(), "joined", metav1.GetOptions{})
	h.must(err)
}

func removal(h *host) {
	const running = "docker ps --quiet --filter label=io.kubernetes.pod.name=keeper"
	before := h.sh(running + " | grep .")
	h.sh("dpkg --remove wherry; test -d /var/lib/wherry")
	h.equal("the service", h.sh("systemctl show --value -p ActiveState wherry"), "inactive")
	h.equal("the pod's containers", h.sh(running), before)
}
