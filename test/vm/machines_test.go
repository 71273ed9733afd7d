//go:build vm

package vm_test

import (
	"context"
	"crypto/ed25519"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"wherry.dev/wherry/test/lab"
)

// A hypervisor is a lab host with libvirtd, a control plane, wherry-cloud, and a web server that has the binary.
type hypervisor struct {
	*host
	lab *lab.Host
	dir string
	// spec is the part that all its machines have in common.
	spec string
}

func startHypervisor(t *testing.T, flags ...string) *hypervisor {
	h := &hypervisor{host: &host{T: t}}
	h.must(lab.CheckLibvirt())
	var err error
	h.dir, err = os.MkdirTemp("", "machines-")
	h.must(err)
	l, err := lab.Up(t.Context(), filepath.Join(h.dir, "lab"), 1)
	h.must(err)
	t.Cleanup(func() { h.must(errors.Join(l.Down(), os.RemoveAll(h.dir))) })
	h.lab = l.Hosts[0]
	socket, err := h.lab.StartLibvirt(t.Context(), h.dir)
	h.must(err)
	h.run(`cp --sparse=always "$1"/cloud/disk.img "$1"/cloud/vmlinuz "$1"/cloud/initrd.img "$0/pool"
		mkdir "$0/www"; cp "$2/wherry-linux-amd64" "$0/www/wherry"; cp "$2/wherry-cloud-linux-amd64" "$0/wherry-cloud"
		printf '[libvirt]\nuri = %s\nemulate = %s\nzone = lab\n' "$3" "$4" >"$0/cloud.conf"
		busybox httpd -p 8080 -h "$0/www" >/dev/null 2>&1`, *guests, *release, "qemu:///system?socket="+socket, fmt.Sprint(*accelerator == "tcg"))
	for _, program := range []struct {
		ready string
		args  []string
	}{
		{"Wherry is ready", append([]string{h.dir + "/www/wherry", "up"}, flags...)},
		{"Looking after", []string{h.dir + "/wherry-cloud", "--cloud-config", h.dir + "/cloud.conf"}},
	} {
		process, err := h.lab.Start(context.Background(), append([]string{"env", "-u", "KUBECONFIG", "-u", "SUDO_USER"}, program.args...)...)
		h.must(err)
		h.must(process.WaitForOutput(t.Context(), program.ready))
		t.Cleanup(func() { t.Log(process.Output()) })
	}
	binary, err := os.ReadFile(h.dir + "/www/wherry")
	h.must(err)
	h.spec = fmt.Sprintf(`binary: {url: "http://%s:8080/wherry", sha256: "%x"},
		libvirt: {baseImage: disk.img, cpus: 1, memoryMiB: 1536, directBoot: {kernel: vmlinuz, initrd: initrd.img, cmdline: "root=/dev/vda rw quiet mitigations=off"}}`,
		lab.GuestGateway, sha256.Sum256(binary))
	h.awaitOutput("", "kubectl get machinepools")
	return h
}

func (h *hypervisor) try(script string, args ...string) (string, error) {
	const tools = `unset KUBECONFIG; export LIBVIRT_DEFAULT_URI="qemu:///system?socket=$0/libvirt-sock"; kubectl() { "$0/www/wherry" kubectl "$@"; }; `
	return h.lab.Run(h.Context(), append([]string{"sh", "-ec", tools + script, h.dir}, args...)...)
}

func (h *hypervisor) run(script string, args ...string) string {
	h.Helper()
	out, err := h.try(script, args...)
	h.must(err)
	return out
}

func (h *hypervisor) apply(manifest string) { h.run(`echo "$1" | kubectl apply -f -`, manifest) }

func (h *hypervisor) awaitOutput(want, script string) {
	h.Helper()
	began := time.Now()
	h.eventually(script, func() error {
		got, err := h.try(script)
		if err == nil && strings.Join(strings.Fields(got), " ") != want {
			state, _ := h.try("kubectl get machines,nodes,pods -o wide")
			time.Sleep(2 * time.Second)
			return fmt.Errorf("got %q, want %q, with:\n%s", got, want, state)
		}
		return err
	})
	h.Logf("after %.0f s: %s", time.Since(began).Seconds(), script)
}

func TestAPoolBootsAGuestThatJoinsAndRunsAPod(t *testing.T) {
	h := startHypervisor(t)
	h.apply(`{apiVersion: wherry.dev/v1alpha1, kind: MachinePool, metadata: {name: guests}, spec: {template: {labels: {made: here}, ` + h.spec + `}}}`)
	h.apply(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: app}, spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}},
		spec: {nodeSelector: {made: here, topology.kubernetes.io/zone: lab}, terminationGracePeriodSeconds: 1, containers: [{name: a, image: "` + lab.Image + `", command: [sleep, "1000"]}]}}}}`)
	h.awaitOutput("1", "kubectl get machinepool guests -o jsonpath={.status.readyReplicas}")
	h.awaitOutput("1", "kubectl get deployment app -o jsonpath={.status.readyReplicas}")
	h.equal("the pod's kernel", h.run("kubectl exec deploy/app -- uname -r | grep -c cloud"), "1")
	h.awaitOutput("", "kubectl get jointokens -o name")

	t.Log("a guest that someone removes is replaced, and its pod moves")
	first := h.run("virsh -q list --uuid | xargs")
	h.run(`virsh destroy $1; virsh undefine $1`, first)
	h.awaitOutput("0", "kubectl get nodes,machines -o yaml | grep -c "+first+" || true")
	h.awaitOutput("1", "kubectl get machinepool guests -o jsonpath={.status.readyReplicas}")
	h.awaitOutput("1", "kubectl get deployment app -o jsonpath={.status.readyReplicas}")

	h.run("kubectl scale machinepool guests --replicas 0")
	h.awaitOutput("node/host-1 disk.img initrd.img vmlinuz", `kubectl get nodes,machines -o name; virsh -q list --all --name; ls "$0/pool"`)
}

func TestALocalControlPlaneMakesTheFirstServerOfAnotherCluster(t *testing.T) {
	h := startHypervisor(t, "--no-agent")
	_, private, err := ed25519.GenerateKey(nil)
	h.must(err)
	key, err := ssh.NewSignerFromKey(private)
	h.must(err)
	h.apply(fmt.Sprintf(`{apiVersion: wherry.dev/v1alpha1, kind: Machine, metadata: {name: first}, spec: {role: NewCluster, sshKeys: [%q], %s}}`,
		strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key.PublicKey()))), h.spec))
	h.awaitOutput("Running", "kubectl get machine first -o jsonpath={.status.phase}")
	address := h.run("kubectl get machine first -o 'jsonpath={.status.addresses[0].address}'")
	h.eventually("the kubeconfig can be fetched", func() error {
		conn, err := h.lab.DialContext(t.Context(), "tcp", address+":22")
		if err != nil {
			return err
		}
		defer conn.Close()
		// The guest makes its key at its first boot, so there is none to expect.
		link, channels, requests, err := ssh.NewClientConn(conn, address, &ssh.ClientConfig{
			User: "debian", Auth: []ssh.AuthMethod{ssh.PublicKeys(key)}, HostKeyCallback: ssh.InsecureIgnoreHostKey(),
		})
		if err != nil {
			return err
		}
		session, err := ssh.NewClient(link, channels, requests).NewSession()
		if err != nil {
			return err
		}
		kubeconfig, err := session.Output("sudo cat /var/lib/wherry/admin.kubeconfig")
		return errors.Join(err, os.WriteFile(h.dir+"/first.kubeconfig", kubeconfig, 0o600))
	})
	h.run(`kubectl --kubeconfig "$0/first.kubeconfig" config set-cluster wherry --server "https://$1:6443" --tls-server-name kubernetes`, address)
	h.awaitOutput("node/first condition met", `kubectl --kubeconfig "$0/first.kubeconfig" wait node/first --for condition=Ready`)
}
