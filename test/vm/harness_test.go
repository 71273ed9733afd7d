//go:build vm

package vm_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/test/vm"
)

var (
	guests      = flag.String("guests", "../../bin/guests", "the folder with what hack/guest-image has made, by suite")
	release     = flag.String("release", "../../bin/release", "the folder that hack/release has filled")
	accelerator = flag.String("accel", "tcg", "QEMU's accelerator")
)

// patience bounds every wait, on an emulated machine that shares its cores.
const patience = 15 * time.Minute

// A host is a guest with the package installed.
type host struct {
	*testing.T
	guest  *vm.Guest
	client kubernetes.Interface
}

func boot(t *testing.T, suite string, kernelArgs ...string) *host {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	dir := t.TempDir()
	guest, err := vm.Boot(ctx, vm.Options{Image: filepath.Join(*guests, suite), Dir: dir, KernelArgs: kernelArgs, Accelerator: *accelerator})
	if err != nil {
		console, _ := os.ReadFile(filepath.Join(dir, "console.log"))
		t.Fatalf("%v\n%s", err, console)
	}
	t.Cleanup(func() {
		if t.Failed() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			journal, err := guest.Run(ctx, nil, "journalctl --no-pager --lines 60 --unit wherry --unit docker")
			t.Log(journal, err)
		}
		guest.Close()
	})
	h := &host{T: t, guest: guest}

	packages, _ := filepath.Glob(filepath.Join(*release, "wherry_*_amd64.deb"))
	if len(packages) != 1 {
		t.Fatalf("want one package for amd64 in %s, found %v: run make test-vm", *release, packages)
	}
	deb, err := os.Open(packages[0])
	h.must(err)
	defer deb.Close()
	_, err = guest.Run(t.Context(), deb, "cat >wherry.deb; dpkg --install wherry.deb")
	h.must(err)
	h.equal("the service after the install", h.sh("systemctl show --value -p ActiveState -p UnitFileState wherry"), "inactive\ndisabled")
	h.sh(`mkdir -p image/bin; cp /usr/bin/busybox image/bin; chroot image /bin/busybox --install -s /bin
		tar -C image -c . | docker import - busybox:vm`)
	t.Log(h.sh(`uname -r; docker version --format 'Docker {{.Server.Version}}'; wherry --version`))
	return h
}

// start enables the service, and connects with the kubeconfig that it writes.
func (h *host) start() {
	h.Helper()
	h.sh("systemctl enable --now wherry")
	h.awaitReady()
	config, err := clientcmd.RESTConfigFromKubeConfig([]byte(h.sh("cat /root/.kube/config")))
	h.must(err)
	config.Dial, config.Timeout = h.guest.DialContext, time.Minute
	h.client, err = kubernetes.NewForConfig(config)
	h.must(err)
}

// awaitReady waits for the service's present run to say so.
func (h *host) awaitReady() {
	h.Helper()
	h.eventually("Wherry is ready", func() error {
		_, err := h.guest.Run(h.Context(), nil, `journalctl -o cat "_SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID wherry)" | grep 'Wherry is ready'`)
		return err
	})
}

// step is a subtest on the same guest.
func (h *host) step(name string, run func(*host)) {
	h.Run(name, func(t *testing.T) { run(&host{t, h.guest, h.client}) })
}

func (h *host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *host) equal(what, got, want string) {
	h.Helper()
	if got != want {
		h.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func (h *host) sh(script string) string {
	h.Helper()
	ctx, cancel := context.WithTimeout(h.Context(), patience)
	defer cancel()
	out, err := h.guest.Run(ctx, nil, script)
	h.must(err)
	return out
}

func (h *host) eventually(what string, check func() error) {
	h.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			h.Fatalf("waiting until %s: %v", what, err)
		}
		time.Sleep(2 * time.Second)
	}
}

// create makes a pod whose containers each run their one argument as a script.
func (h *host) create(name, spec string) {
	h.Helper()
	pod := &corev1.Pod{Name: name}
	h.must(yaml.UnmarshalStrict([]byte(spec), &pod.Spec))
	pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].Image, pod.Spec.Containers[i].Command = "busybox:vm", []string{"sh", "-c"}
	}
	_, err := h.client.CoreV1().Pods(metav1.NamespaceDefault).Create(h.Context(), pod, metav1.CreateOptions{})
	h.must(err)
}

func (h *host) await(name, what string, met func(*corev1.Pod) bool) (pod *corev1.Pod) {
	h.Helper()
	h.eventually("pod "+name+" "+what, func() (err error) {
		if pod, err = h.client.CoreV1().Pods(metav1.NamespaceDefault).Get(h.Context(), name, metav1.GetOptions{}); err == nil && !met(pod) {
			err = fmt.Errorf("its status is %+v", pod.Status)
		}
		return err
	})
	return pod
}

func (h *host) remove(name string) {
	h.must(h.client.CoreV1().Pods(metav1.NamespaceDefault).Delete(h.Context(), name, metav1.DeleteOptions{}))
}

func (h *host) ended(name string) *corev1.Pod { return h.await(name, "has ended", podinfo.Ended) }

func (h *host) log(pod, container string) string {
	h.Helper()
	text, err := h.client.CoreV1().Pods(metav1.NamespaceDefault).GetLogs(pod, &corev1.PodLogOptions{Container: container}).DoRaw(h.Context())
	h.must(err)
	return strings.TrimSpace(string(text))
}
