package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

func TestPodVolumesFollowTheirSources(t *testing.T) {
	p := newPodTest(t)
	p.setConfigMap("c", map[string]string{"run": "#!/bin/sh\necho one"})
	p.setSecret("s", corev1.SecretTypeOpaque, "key", "hunter2")
	pod := p.create("p", `
initContainers: [{name: init, args: [echo shared > /memory/f], volumeMounts: [{name: memory, mountPath: /memory}]}]
containers:
- name: app
  securityContext: {runAsUser: 1000}
  env: [{name: KEY, valueFrom: {secretKeyRef: {name: s, key: key}}}]
  volumeMounts:
  - {name: memory, mountPath: /memory}
  - {name: disk, mountPath: /www}
  - {name: config, mountPath: /config}
  - {name: secret, mountPath: /config/nested}
  - {name: config, mountPath: /etc/run, subPath: run}
  - {name: labels, mountPath: /pod}
volumes:
- {name: memory, emptyDir: {medium: Memory}}
- {name: disk, emptyDir: {}}
- {name: config, configMap: {name: c, defaultMode: 0755}}
- {name: secret, secret: {secretName: s}}
- {name: labels, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}`)
	id := podContainerID(p.ready("p"))
	p.equal("the files", p.exec("p", `cat /memory/f; touch /www/f; /config/run; /etc/run; ls /etc/passwd; cat /config/nested/key; echo; stat -fc %T /config/nested`),
		"shared\none\none\n/etc/passwd\nhunter2\ntmpfs")
	p.contains("a write to a ConfigMap", p.exec("p", "touch /config/x"), "Read-only file system")
	if labels := p.sh(`docker inspect -f '{{.Config.Labels}}' "$1"`, id); strings.Contains(labels, "hunter2") {
		t.Errorf("the Secret is in a label: %s", labels)
	}

	p.setConfigMap("c", map[string]string{"run": "#!/bin/sh\necho two"})
	p.awaitExec("p", "/config/run; /etc/run; cat /config/nested/key", "two\none\nhunter2")
	p.patch("p", "metadata: {labels: {tier: web}}")
	p.awaitExec("p", "cat /pod/labels", "app=\"p\"\ntier=\"web\"")
	p.remove("p", nil)
	p.gone(pod)
}

func TestPodCannotReachTheHostThroughPaths(t *testing.T) {
	p := newPodTest(t)
	dir, _ := p.hostDir()
	p.sh(`echo private > "$1/file"`, dir)
	p.create("link", `
initContainers: [{name: plant, args: [ln -s `+dir+` /v/out], volumeMounts: [{name: v, mountPath: /v}]}]
containers: [{name: app, volumeMounts: [{name: v, mountPath: /v, subPath: out}]}]
volumes: [{name: v, emptyDir: {}}]`)
	p.contains("the status", p.waiting("link", "CreateContainerConfigError"), "leads out of the volume")

	p.output("message", `containers: [{name: app, args: [echo -n mine > `+dir+`/file], terminationMessagePath: /../..`+dir+`/file}]`)
	p.equal("the message", podFirst(p.finished("message")).State.Terminated.Message, "mine")
	p.equal("the host's file", p.sh(`cat "$1/file"`, dir), "private")
}

func TestPodSeesTheHostsMounts(t *testing.T) {
	p := newPodTest(t)
	dir, volume := p.hostDir()
	p.sh(`mkdir "$1/before" "$1/after"; mount -t tmpfs tmpfs "$1/before"`, dir)
	p.create("p", `
containers:
- name: app
  volumeMounts: [{name: host, mountPath: /ro, readOnly: true}, {name: host, mountPath: /slave, mountPropagation: HostToContainer}, {name: root, mountPath: /host, readOnly: true}]
volumes: [`+volume+`, {name: root, hostPath: {path: /var/lib}}]`)
	p.ready("p")
	p.sh(`mount -t tmpfs tmpfs "$1/after"; touch "$1/after/new"`, dir)
	p.equal("what it can do", p.exec("p", `touch /ro/before/f; touch /ro/f; ls /ro/after; ls /slave/after`), "touch: /ro/f: Read-only file system\nnew")
}

func TestPodKeepsDataInAClaim(t *testing.T) {
	p := newPodTest(t)
	dir, _ := p.hostDir()
	var pv corev1.PersistentVolume
	var claim corev1.PersistentVolumeClaim
	names := strings.NewReplacer("NS", p.ns, "DIR", dir, "NODE", p.host.Name())
	p.must(yaml.UnmarshalStrict([]byte(names.Replace(`
metadata: {name: NS}
spec:
  {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, storageClassName: NS, local: {path: DIR},
   nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [NODE]}]}]}}}`)), &pv))
	p.must(yaml.UnmarshalStrict([]byte(names.Replace(`
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, storageClassName: NS, volumeName: NS}`)), &claim))
	made, err := p.client.CoreV1().PersistentVolumeClaims(p.ns).Create(t.Context(), &claim, metav1.CreateOptions{})
	p.must(err)
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: p.ns, Name: made.Name, UID: made.UID}
	_, err = p.client.CoreV1().PersistentVolumes().Create(t.Context(), &pv, metav1.CreateOptions{})
	p.must(err)

	const spec = `
securityContext: {runAsUser: 1000, fsGroup: 2000}
containers: [{name: app, args: ['echo x >> /data/f; wc -l < /data/f; stat -c %g /data/f'], volumeMounts: [{name: v, mountPath: /data, subPath: db}]}]
volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]`
	p.equal("the first pod", p.output("first", spec), "1\n2000")
	first := p.finished("first")
	p.remove("first", nil)
	p.gone(first)
	p.equal("the second pod", p.output("second", spec), "2\n2000")
}

func TestPodKeepsDataInAClaimOnAHostPath(t *testing.T) {
	p := newPodTest(t)
	dir, _ := p.hostDir()
	names := strings.NewReplacer("NS", p.ns, "DIR", dir)
	var pv corev1.PersistentVolume
	var claim corev1.PersistentVolumeClaim
	p.must(yaml.UnmarshalStrict([]byte(names.Replace(`
metadata: {name: NS}
spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, storageClassName: NS, hostPath: {path: DIR/new, type: DirectoryOrCreate}}`)), &pv))
	p.must(yaml.UnmarshalStrict([]byte(names.Replace(`
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, storageClassName: NS}`)), &claim))
	_, err := p.client.CoreV1().PersistentVolumes().Create(t.Context(), &pv, metav1.CreateOptions{})
	p.must(err)
	_, err = p.client.CoreV1().PersistentVolumeClaims(p.ns).Create(t.Context(), &claim, metav1.CreateOptions{})
	p.must(err)

	p.output("p", `
containers: [{name: app, args: [echo kept > /data/f], volumeMounts: [{name: v, mountPath: /data}]}]
volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]`)
	pod := p.finished("p")
	p.remove("p", nil)
	p.gone(pod)
	p.equal("the host's file", p.sh(`cat "$1/new/f"`, dir), "kept")
}

func TestPodThatIsEvictedGivesItsDiskBack(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app, args: ['dd if=/dev/zero of=/f bs=1M count=3; IDLE'], resources: {limits: {ephemeral-storage: 1Mi}}}]`)
	pod := p.finished("p")
	p.eventually("its containers to be removed", func() (bool, string) {
		left := p.sh(`docker ps -aq -f "label=io.kubernetes.pod.uid=$1"`, string(pod.UID))
		return left == "", left
	})
	if pod = p.finished("p"); pod.Status.Reason != "Evicted" || podFirst(pod).State.Terminated == nil {
		t.Errorf("the status no longer tells of the eviction: %+v", pod.Status)
	}
}

func TestPodIsEvictedForFillingItsEmptyDir(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `
containers: [{name: app, args: ['dd if=/dev/zero of=/v/f bs=1M count=3; IDLE'], volumeMounts: [{name: v, mountPath: /v}]}]
volumes: [{name: v, emptyDir: {sizeLimit: 1Mi}}]`)
	status := p.finished("p").Status
	p.contains("the status", string(status.Phase)+status.Reason+status.Message, "FailedEvicted", `EmptyDir volume "v"`)
}
