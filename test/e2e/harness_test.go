// Package e2e drives the built binary as a user would, on lab hosts with a real Docker Engine.
package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/test/lab"
)

// patience bounds every wait. It is generous because tests run side by side on small machines.
const patience = 90 * time.Second

var (
	// scratch is seen by every lab host under the same path.
	scratch string
	// atExit undoes the shared cluster.
	atExit func() error
)

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "wherry-e2e-"); err == nil {
		// Some tests run the binary as another user.
		err = os.Chmod(scratch, 0o755)
	}
	if err == nil {
		m.Run()
	}
	if atExit != nil {
		err = atExit()
	}
	if err := errors.Join(err, os.RemoveAll(scratch)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// binary is the program under test: WHERRY_BINARY, or else a fresh build.
var binary = sync.OnceValues(func() (string, error) {
	path := filepath.Join(scratch, "wherry")
	if built := os.Getenv("WHERRY_BINARY"); built != "" {
		return path, exec.Command("cp", built, path).Run()
	}
	return path, goBuild(path, "wherry.dev/wherry/cmd/wherry")
})

func goBuild(path, pkg string) error {
	build := exec.Command("go", "build", "-o", path, pkg)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("building %s: %w\n%s", pkg, err, out)
	}
	return nil
}

// A cluster is one lab host, with Wherry on it once up has been called.
type cluster struct {
	*lab.Host
	// outside is another machine on the host's network.
	outside *lab.Host
	binary  string

	process *lab.Process
	config  *rest.Config
	client  *kubernetes.Clientset
}

func bootHosts(ctx context.Context, count int) ([]*cluster, func() error, error) {
	if err := lab.Check(); err != nil {
		return nil, nil, fmt.Errorf("these tests need a lab, which make test sets up: %w", err)
	}
	path, err := binary()
	if err != nil {
		return nil, nil, err
	}
	dir, err := os.MkdirTemp(scratch, "lab-")
	if err != nil {
		return nil, nil, err
	}
	l, err := lab.Up(ctx, dir, count)
	if err != nil {
		return nil, nil, err
	}
	var hosts []*cluster
	for _, host := range l.Hosts {
		hosts = append(hosts, &cluster{Host: host, outside: l.Switch, binary: path})
	}
	return hosts, l.Down, nil
}

// ownHost returns a host without Wherry, for a test that stops, kills or reconfigures it.
func ownHost(t *testing.T) *cluster {
	t.Helper()
	return ownHosts(t, 1)[0]
}

// ownHosts returns several, on one network.
func ownHosts(t *testing.T, count int) []*cluster {
	t.Helper()
	hosts, down, err := bootHosts(t.Context(), count)
	must(t, err)
	t.Cleanup(func() {
		for _, c := range hosts {
			c.logOnFailure(t)
		}
		must(t, down())
	})
	return hosts
}

var sharedCluster = sync.OnceValues(func() (*cluster, error) {
	hosts, down, err := bootHosts(context.Background(), 1)
	if err != nil {
		return nil, err
	}
	atExit = down
	return hosts[0], hosts[0].start()
})

// shared returns a namespace of the test's own on a cluster that other tests use at the same time.
func shared(t *testing.T) *namespace {
	t.Helper()
	c, err := sharedCluster()
	must(t, err)
	t.Cleanup(func() { c.logOnFailure(t) })
	return c.namespace(t)
}

func (c *cluster) logOnFailure(t *testing.T) {
	if t.Failed() && c.process != nil {
		t.Logf("wherry's output on %s:\n%s", c.Name(), c.process.Output())
	}
}

// up runs wherry up and waits for it to say that it is ready.
func (c *cluster) up(t *testing.T, flags ...string) {
	t.Helper()
	must(t, c.start(flags...))
}

func (c *cluster) start(flags ...string) (err error) {
	if c.process, err = c.Start(context.Background(), append([]string{"env", "-u", "KUBECONFIG", "-u", "SUDO_USER", c.binary, "up"}, flags...)...); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := c.process.WaitForOutput(ctx, "Wherry is ready"); err != nil {
		return fmt.Errorf("%w\n%s", err, c.process.Output())
	}
	return c.connect()
}

// connect makes the client from the kubeconfig that Wherry has written.
func (c *cluster) connect() (err error) {
	if c.config, err = c.Kubeconfig(); err != nil {
		return err
	}
	c.client, err = kubernetes.NewForConfig(c.config)
	return err
}

// run runs a command on the host, and fails the test if it fails.
func (c *cluster) run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.Run(t.Context(), args...)
	must(t, err)
	return out
}

// buildImage makes an image on the host from a Dockerfile that needs no context.
func (c *cluster) buildImage(t *testing.T, tag, dockerfile string) {
	t.Helper()
	build := c.Command(t.Context(), "env", "DOCKER_BUILDKIT=0", "docker", "build", "--quiet", "--tag", tag, "-")
	build.Stdin = strings.NewReader(dockerfile)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building %s: %v\n%s", tag, err, out)
	}
}

// A namespace is where one test works.
type namespace struct {
	*cluster
	t    *testing.T
	name string
}

func (c *cluster) namespace(t *testing.T) *namespace {
	t.Helper()
	ns, err := c.client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{GenerateName: "test-"}, metav1.CreateOptions{})
	must(t, err)
	n := &namespace{cluster: c, t: t, name: ns.Name}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		if t.Failed() {
			state, _ := n.kubectlCommand(ctx, "get", "all,events", "-o", "wide").Output()
			t.Logf("namespace %s:\n%s", n.name, state)
		}
		// The test may have stopped the cluster.
		_ = c.client.CoreV1().Namespaces().Delete(ctx, n.name, metav1.DeleteOptions{})
	})
	return n
}

func (n *namespace) kubectlCommand(ctx context.Context, args ...string) *exec.Cmd {
	return n.Command(ctx, append([]string{"env", "-u", "KUBECONFIG", "kubectl", "--namespace", n.name}, args...)...)
}

// tryKubectl runs kubectl on the host. It returns the trimmed output, and an error that quotes standard error.
func (n *namespace) tryKubectl(stdin string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(n.t.Context(), patience)
	defer cancel()
	var stderr strings.Builder
	cmd := n.kubectlCommand(ctx, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w: %s", strings.Join(args, " "), err, stderr.String())
	}
	return strings.TrimSpace(string(out)), err
}

func (n *namespace) kubectl(args ...string) string {
	n.t.Helper()
	out, err := n.tryKubectl("", args...)
	must(n.t, err)
	return out
}

func (n *namespace) apply(manifest string) {
	n.t.Helper()
	_, err := n.tryKubectl(manifest, "apply", "-f", "-")
	must(n.t, err)
}

// awaitPod returns a pod once it meets a condition.
func (n *namespace) awaitPod(name, what string, met func(*corev1.Pod) bool) (pod *corev1.Pod) {
	n.t.Helper()
	eventually(n.t, "pod "+name+" "+what, func() (err error) {
		if pod, err = n.client.CoreV1().Pods(n.name).Get(n.t.Context(), name, metav1.GetOptions{}); err == nil && !met(pod) {
			err = fmt.Errorf("its status is %+v", pod.Status)
		}
		return err
	})
	return pod
}

func isReady(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition.Status == corev1.ConditionTrue
		}
	}
	return false
}

// eventually waits until check returns nil, and otherwise fails with its last error.
func eventually(t *testing.T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("waiting until %s: %v", what, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
