package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"wherry.dev/wherry/test/lab"
)

// hostState lists all that Wherry could leave on a host.
const hostState = `
docker ps --all --no-trunc --format '{{.ID}} {{.Names}} {{.State}}'; docker images --format '{{.Repository}}:{{.Tag}}'; docker volume ls -q
ip -o link | cut -d' ' -f2; ip -4 route show table all; ip rule
nft --stateless list ruleset; iptables -S; iptables -t nat -S
cut -d' ' -f5 /proc/self/mountinfo; sysctl net.ipv4.ip_forward
find /var/log /var/lib -maxdepth 1 | sort`

// expect runs a command of the binary, and checks whether it succeeds and what it says.
func (c *cluster) expect(t *testing.T, succeeds bool, command string, wants ...string) {
	t.Helper()
	out, err := c.wherry(t, strings.Fields(command)...)
	if (err == nil) != succeeds {
		t.Errorf("wherry %s on %s: %v\n%s", command, c.Name(), err, out)
	}
	for _, want := range wants {
		if !strings.Contains(out, want) {
			t.Errorf("wherry %s on %s lacks %q:\n%s", command, c.Name(), want, out)
		}
	}
}

func TestDoctorAndResetOnTwoHosts(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, worker := hosts[0], hosts[1]
	worker.moveBehindRouter(t)
	server.run(t, "docker", "run", "--detach", "--name", "bystander", "--publish", "80:80", lab.Image, "httpd", "-f", "-h", "/etc")
	server.run(t, "sh", "-ec", "mkdir -p ~/.kube; kubectl --kubeconfig ~/.kube/config config set-cluster other --server https://192.0.2.1")
	bystanderServes := func() {
		t.Helper()
		_, err := server.outside.Run(t.Context(), "busybox", "wget", "-qO-", "http://"+server.Addr().String()+"/passwd")
		must(t, err)
	}
	state := func() []string {
		return strings.Split(server.run(t, "sh", "-c", hostState+"; cat ~/.kube/config")+worker.run(t, "sh", "-c", hostState), "\n")
	}
	for _, host := range hosts {
		// iptables-nft makes a built-in chain when it is first used, and keeps it when it is empty again.
		host.run(t, "iptables", "-P", "INPUT", "ACCEPT")
	}
	before := state()
	server.expect(t, true, "doctor", "ok       docker", "ok       kernel", "ok       ranges", "ok       firewall", "TCP port 80, which Ingresses need, is in use")
	server.expect(t, false, "doctor --port 80 --pod-cidr 198.51.0.0/16", "PROBLEM  ports", "--port", "PROBLEM  ranges", "overlaps")
	worker.expect(t, false, "doctor "+server.Addr().String(), "the API refuses connections")

	server.upForOthers(t)
	worker.join(t, server, server.token(t))
	n := server.namespace(t)
	n.apply(everywhere + `
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: keeper}
spec:
  nodeSelector: {kubernetes.io/hostname: host-1}
  containers:
  - name: app
    image: busybox:lab
    command: [sh, -c, 'echo precious | tee /data/file /host/file; ` + podIdle + `']
    ports: [{containerPort: 80, hostPort: 8080}]
    volumeMounts: [{name: data, mountPath: /data}, {name: host, mountPath: /host, subPath: sub}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: host, hostPath: {path: /var/lib/home}}]`)
	n.awaitPod("keeper", "is ready", isReady)
	n.kubectl("rollout", "status", "daemonset/web")
	// The worker gets a copy of this image, which reset must remove.
	server.buildImage(t, "built:1", "FROM "+lab.Image+"\nCMD "+podIdle)
	n.kubectl("run", "traveller", "--image=built:1", `--overrides={"spec": {"nodeName": "host-2"}}`)
	n.awaitPod("traveller", "is ready", isReady)

	server.expect(t, true, "doctor", "the agent of host-2 answers", "the pods of host-2 are reached by wherry-vxlan")
	// The tunnel's own address is no obstacle to a restart.
	worker.stop(t)
	worker.join(t, server, "")
	worker.expect(t, true, "doctor", "the API answers", "the pods of host-1 are reached")
	worker.run(t, "sh", "-ec", "iptables -P INPUT DROP; iptables -A INPUT -p tcp -j ACCEPT")
	server.expect(t, false, "doctor", "the pods of host-2 cannot be reached", "allow UDP 8472")
	worker.expect(t, false, "doctor", "iptables turns away")
	worker.run(t, "sh", "-ec", "iptables -P INPUT ACCEPT; iptables -D INPUT -p tcp -j ACCEPT")

	server.expect(t, false, "reset --yes", "already running")
	server.expect(t, false, "reset --yes --data-dir /var/lib/elsewhere", "another data folder is running")
	server.expect(t, false, "reset --yes --data-dir /var/lib/home", "not Wherry's")
	server.stop(t)
	worker.stop(t)
	server.expect(t, false, "reset", "nothing was removed")
	if server.run(t, "docker", "ps", "--quiet", "--filter", "label=io.kubernetes.pod.name=keeper") == "" {
		t.Error("a reset that was refused stopped a pod")
	}
	server.expect(t, true, "reset --yes", "The data of volumes stays")
	worker.expect(t, true, "reset --yes")
	bystanderServes()
	if got := server.run(t, "sh", "-ec", "cat /var/lib/wherry/agent/volumes/*/file ~/sub/file; cd /var/lib/wherry; ls . agent | xargs"); got != "precious\nprecious\n.: agent format agent: volumes" {
		t.Errorf("what stays is:\n%s", got)
	}

	server.run(t, "docker", "rmi", "built:1")

	// The folder is fit for a new cluster.
	server.up(t)
	server.stop(t)
	server.expect(t, true, "reset --yes --volumes", "THE DATA OF ALL VOLUMES")
	server.expect(t, true, "reset --yes")
	bystanderServes()
	if diff := cmp.Diff(before, state()); diff != "" {
		t.Errorf("the hosts (-before +after):\n%s", diff)
	}
}

func TestDoctorRefusesEnginesByName(t *testing.T) {
	t.Parallel()
	c := shared(t).cluster
	engine := func(info string) string {
		dir, err := os.MkdirTemp(scratch, "engine-")
		must(t, err)
		listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
		must(t, err)
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Api-Version", "1.44")
			fmt.Fprint(w, info)
		})}
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(func() { _ = server.Close() })
		return "unix://" + listener.Addr().String()
	}
	for want, host := range map[string]string{
		"rootless":          engine(`{"SecurityOptions": ["name=rootless"]}`),
		"Docker Desktop":    engine(`{"OperatingSystem": "Docker Desktop"}`),
		"is remote":         engine(`{"KernelVersion": "another"}`),
		"of this host":      "tcp://127.0.0.1:1",
		"no Docker answers": "unix://" + filepath.Join(scratch, "nothing"),
	} {
		out, failure := c.Command(t.Context(), "env", "DOCKER_HOST="+host, c.binary, "doctor", "-o", "json").Output()
		var report struct {
			Findings []struct{ Status, Detail, Remedy string }
		}
		must(t, json.Unmarshal(out, &report))
		if f := report.Findings[0]; failure == nil || f.Status != "problem" || !strings.Contains(f.Detail, want) || f.Remedy == "" {
			t.Errorf("want a problem with %q, got %+v and %v", want, f, failure)
		}
	}
}

func TestResetTakesItsPolicyOutOfFirewalld(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.installFirewalls(t)
	c.run(t, "sh", "-ec", firewalld.start)
	c.expect(t, true, "doctor", "firewalld runs")
	c.up(t)
	const traces = "{ nft list ruleset; iptables -S; find /etc/firewalld; } | grep -i wherry || true"
	if got := c.run(t, "sh", "-c", traces); !strings.Contains(got, "wherry.xml") {
		t.Fatalf("there is no policy to remove:\n%s", got)
	}
	c.stop(t)
	c.expect(t, true, "reset --yes")
	if got := c.run(t, "sh", "-c", traces); got != "" {
		t.Errorf("this is left:\n%s", got)
	}
}
