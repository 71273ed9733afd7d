package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

// keeper is a pod without an owner, which has a claim of its own name.
func keeper(name, node string) string {
	return fmt.Sprintf(`
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %[1]s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: %[1]s}, spec: {terminationGracePeriodSeconds: 0, nodeSelector: {%[2]s},
  volumes: [{name: v, persistentVolumeClaim: {claimName: %[1]s}}],
  containers: [{name: main, image: "%[3]s", command: [sleep, "1000"], volumeMounts: [{name: v, mountPath: /data}]}]}}`, name, node, lab.Image)
}

func (n *namespace) awaitFile(pod, path, want string) {
	n.t.Helper()
	eventually(n.t, pod+" has "+path, func() error {
		got, err := n.tryKubectl("", "exec", pod, "--", "cat", path)
		return expect(got, want, err)
	})
}

func TestABackupBringsTheClusterUpOnAnotherHost(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	old, node, blank := hosts[0], hosts[1], hosts[2]
	old.upForOthers(t)
	node.join(t, old, old.token(t))
	n := old.namespace(t)
	n.kubectl("label", "node", old.Name(), "rack=1")
	n.apply(keeper("here", "rack: '1'"))
	n.apply(keeper("there", "kubernetes.io/hostname: host-2"))
	n.kubectl("create", "secret", "generic", "kept", "--from-literal=key=value")
	n.awaitPod("here", "is ready", isReady)
	n.awaitPod("there", "is ready", isReady)
	n.kubectl("exec", "here", "--", "sh", "-c", "echo saved >/data/file")

	archive := filepath.Join(t.TempDir(), "backup")
	said := old.run(t, old.binary, "backup", "save", archive)
	for _, want := range []string{"claim " + n.name + "/there: it is on node host-2", "may be inconsistent"} {
		if !strings.Contains(said, want) || strings.Contains(said, "/here") {
			t.Errorf("want %q, and no word of the included claim, in:\n%s", want, said)
		}
	}
	if info, err := os.Stat(archive); err != nil || info.Mode() != 0o600 {
		t.Errorf("the archive is %v, %v", info, err)
	}
	if said := old.run(t, old.binary, "backup", "save", "--no-volumes", archive+"-bare"); !strings.Contains(said, "/here: volumes were left out") {
		t.Errorf("without volumes, it says:\n%s", said)
	}
	old.fails(t, "already running", "backup", "restore", archive)

	t.Log("on the same host, what came after the backup is set aside")
	n.kubectl("exec", "here", "--", "sh", "-c", "echo newer >/data/file")
	n.apply(keeper("unknown", "rack: '1'"))
	n.awaitPod("unknown", "is ready", isReady)
	n.kubectl("exec", "unknown", "--", "sh", "-c", "echo unknown >/data/file")
	late, err := n.client.CoreV1().Secrets(n.name).List(t.Context(), metav1.ListOptions{})
	must(t, err)
	old.stop(t)
	content, err := os.ReadFile(archive)
	must(t, err)
	content[len(content)/2] ^= 1
	must(t, os.WriteFile(archive+"-damaged", content, 0o600))
	old.fails(t, "damaged", "backup", "restore", archive+"-damaged")
	old.run(t, old.binary, "backup", "restore", archive)
	old.up(t)
	n.awaitFile("here", "/data/file", "saved")
	eventually(t, "the pod that the backup does not know is gone", func() error {
		return expect(old.run(t, "docker", "ps", "-q", "--filter=name=unknown"), "", nil)
	})
	must(t, expect(sortedWords(old.run(t, "sh", "-c", "cd /var/lib/wherry; ls before-restore-*; find agent/volumes -name file | xargs cat")),
		"etcd newer saved server.json unknown", nil))

	t.Log("a watch that began before cannot go on as if nothing had happened")
	watch, err := n.client.CoreV1().Secrets(n.name).Watch(t.Context(), metav1.ListOptions{ResourceVersion: late.ResourceVersion})
	if err == nil {
		err = apierrors.FromObject((<-watch.ResultChan()).Object)
	}
	if !apierrors.IsResourceExpired(err) {
		t.Errorf("the watch gave %v", err)
	}

	t.Log("a blank host takes over, and the node follows")
	must(t, old.PowerOff(t.Context()))
	blank.run(t, blank.binary, "backup", "restore", archive)
	blank.upForOthers(t)
	n = n.on(blank)
	n.awaitFile("here", "/data/file", "saved")
	must(t, expect(n.kubectl("get", "nodes", "-o=name")+n.kubectl("get", "secret/kept", "-o=jsonpath={.data.key}"), "node/host-2\nnode/host-3dmFsdWU=", nil))
	n.kubectl("delete", "pod", "here")
	n.apply(keeper("here", "rack: '1'"))
	n.awaitFile("here", "/data/file", "saved")
	node.stop(t)
	node.join(t, blank, "")
	n.kubectl("exec", "there", "--", "true")
}

func TestTheLastServerRecoversFromLostQuorum(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	lost, left := hosts[0], hosts[1]
	lost.upForOthers(t)
	left.joinAsServer(t, lost, lost.token(t, "--control-plane"))
	n := left.namespace(t)
	n.apply(sleeper("kept", left.Name()))
	n.awaitPod("kept", "is ready", isReady)
	containers := left.run(t, "docker", "ps", "-q")
	must(t, lost.PowerOff(t.Context()))

	left.stop(t)
	left.launch(t)
	must(t, left.process.WaitForOutput(t.Context(), "run wherry backup save --no-volumes here"))
	if said := left.run(t, left.binary, "backup", "save", "--no-volumes", "/var/lib/backup"); !strings.Contains(said, "out of touch") {
		t.Errorf("it says: %s", said)
	}
	left.stop(t)
	left.run(t, left.binary, "backup", "restore", "/var/lib/backup")
	left.upForOthers(t)
	left.awaitServers(t, "host-2 leader")
	n.kubectl("exec", "kept", "--", "true")
	must(t, expect(left.run(t, "docker", "ps", "-q"), containers, nil))

	t.Log("the old server cannot draw it back, and joins afresh")
	must(t, lost.PowerOn(t.Context()))
	n.kubectl("delete", "node", lost.Name())
	lost.joinAsServer(t, left, left.token(t, "--control-plane"), "--data-dir=/var/lib/afresh")
	left.awaitServers(t, "host-1 up host-2 leader")
}
