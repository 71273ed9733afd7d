package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/test/lab"
)

// podIdle is a script that waits, and ends at once on SIGTERM.
const podIdle = `trap exit TERM; sleep 9999 & wait`

// A podTest runs pods in a namespace of its own, on the one node of a cluster.
type podTest struct {
	*testing.T
	space  *namespace
	ns     string
	host   *lab.Host
	config *rest.Config
	client kubernetes.Interface
}

func newPodTest(t *testing.T) *podTest {
	t.Parallel()
	return podTestIn(shared(t))
}

func podTestIn(n *namespace) *podTest {
	config, address := rest.CopyConfig(n.config), strings.TrimPrefix(n.config.Host, "https://")
	config.ServerName, _, _ = net.SplitHostPort(address)
	config.Host, config.Dial = "https://"+podRelay(n.t, n.Host, address), nil
	return &podTest{T: n.t, space: n, ns: n.name, host: n.Host, config: config, client: kubernetes.NewForConfigOrDie(config)}
}

func (p *podTest) pods() corev1client.PodInterface { return p.client.CoreV1().Pods(p.ns) }

func (p *podTest) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *podTest) equal(what, got, want string) {
	p.Helper()
	if got != want {
		p.Errorf("%s:\n%s\nwant:\n%s", what, got, want)
	}
}

func (p *podTest) contains(what, got string, wants ...string) {
	p.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			p.Errorf("%s lacks %q:\n%s", what, want, got)
		}
	}
}

// eventually waits for a condition, which also describes what it saw.
func (p *podTest) eventually(what string, condition func() (bool, string)) {
	p.Helper()
	eventually(p.T, what, func() error {
		if done, saw := condition(); !done {
			return errors.New(saw)
		}
		return nil
	})
}

// sh runs a script on the host.
func (p *podTest) sh(script string, args ...string) string {
	p.Helper()
	out, err := p.host.Run(p.Context(), append([]string{"sh", "-ec", script, "sh"}, args...)...)
	p.must(err)
	return out
}

// build parses a spec. A container with no image runs its one argument as a script, or else idles.
func (p *podTest) build(name, spec string) *corev1.Pod {
	p.Helper()
	pod := &corev1.Pod{Name: name, Labels: map[string]string{"app": name}}
	p.must(yaml.UnmarshalStrict([]byte(strings.ReplaceAll(spec, "IDLE", podIdle)), &pod.Spec))
	pod.Spec.NodeName = p.host.Name()
	for c := range podspec.Containers(pod) {
		if c.Image == "" {
			if c.Image, c.Command = lab.Image, []string{"sh", "-c"}; c.Args == nil {
				c.Args = []string{podIdle}
			}
		}
	}
	return pod
}

func (p *podTest) create(name, spec string) *corev1.Pod {
	p.Helper()
	pod := p.build(name, spec)
	// A new namespace gets its service account a moment later.
	p.eventually("the pod to be accepted", func() (bool, string) {
		created, err := p.pods().Create(p.Context(), pod, metav1.CreateOptions{})
		if err == nil {
			pod = created
		} else if !strings.Contains(strings.ToLower(err.Error()), "service") {
			p.Fatal(err)
		}
		return err == nil, fmt.Sprint(err)
	})
	return pod
}

func (p *podTest) patch(name, patch string, subresource ...string) {
	p.Helper()
	body, err := yaml.YAMLToJSON([]byte(patch))
	p.must(err)
	_, err = p.pods().Patch(p.Context(), name, types.StrategicMergePatchType, body, metav1.PatchOptions{}, subresource...)
	p.must(err)
}

func (p *podTest) await(name, what string, condition func(*corev1.Pod) bool) (pod *corev1.Pod) {
	p.Helper()
	p.eventually("pod "+name+" to be "+what, func() (bool, string) {
		var err error
		if pod, err = p.pods().Get(p.Context(), name, metav1.GetOptions{}); err != nil {
			return false, err.Error()
		}
		status, _ := yaml.Marshal(pod.Status)
		if isReady(pod) && pod.Status.PodIP == "" {
			p.Fatalf("pod %s is Ready without an address:\n%s", name, status)
		}
		return condition(pod), string(status)
	})
	return pod
}

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

// podFirst returns the status of the first main container.
func podFirst(pod *corev1.Pod) corev1.ContainerStatus {
	if len(pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return pod.Status.ContainerStatuses[0]
}

func podContainerID(pod *corev1.Pod) string {
	return strings.TrimPrefix(podFirst(pod).ContainerID, "docker://")
}

func (p *podTest) ready(name string) *corev1.Pod {
	p.Helper()
	return p.await(name, "ready", isReady)
}

func (p *podTest) finished(name string) *corev1.Pod {
	p.Helper()
	return p.await(name, "finished", podinfo.Ended)
}

func (p *podTest) restarted(name string, count int32) *corev1.Pod {
	p.Helper()
	return p.await(name, "ready after a restart", func(pod *corev1.Pod) bool { return isReady(pod) && podFirst(pod).RestartCount == count })
}

// waiting returns the message with which the first container waits for the reason.
func (p *podTest) waiting(name, reason string) string {
	p.Helper()
	return podFirst(p.await(name, reason, func(pod *corev1.Pod) bool {
		w := podFirst(pod).State.Waiting
		return w != nil && w.Reason == reason && w.Message != ""
	})).State.Waiting.Message
}

// output runs a pod to its end and returns the log of its only main container.
func (p *podTest) output(name, spec string) string {
	p.Helper()
	p.create(name, "restartPolicy: Never\n"+spec)
	if pod := p.finished(name); pod.Status.Phase != corev1.PodSucceeded {
		status, _ := yaml.Marshal(pod.Status)
		p.Fatalf("pod %s failed:\n%s\n%s", name, status, p.logs(name, corev1.PodLogOptions{}))
	}
	return p.logs(name, corev1.PodLogOptions{})
}

func (p *podTest) logs(name string, opts corev1.PodLogOptions) string {
	p.Helper()
	text, err := p.pods().GetLogs(name, &opts).DoRaw(p.Context())
	if err != nil {
		p.Errorf("reading the log of %s: %v: %s", name, err, text)
	}
	return strings.TrimSpace(string(text))
}

func (p *podTest) event(name, reason string, wants ...string) {
	p.Helper()
	p.eventually("an Event "+reason+" on "+name, func() (bool, string) {
		list, err := p.client.CoreV1().Events(p.ns).List(p.Context(), metav1.ListOptions{})
		if err != nil {
			return false, err.Error()
		}
		var saw string
		for _, e := range list.Items {
			matches := e.InvolvedObject.Name == name && e.Reason == reason
			for _, want := range wants {
				matches = matches && strings.Contains(e.Message, want)
			}
			if saw += e.Reason + ": " + e.Message + "\n"; matches {
				return true, ""
			}
		}
		return false, saw
	})
}

func (p *podTest) remove(name string, grace *int64) {
	p.Helper()
	p.must(p.pods().Delete(p.Context(), name, metav1.DeleteOptions{GracePeriodSeconds: grace}))
}

// gone waits until neither the API nor the host has any trace of a pod.
func (p *podTest) gone(pod *corev1.Pod) {
	p.Helper()
	p.eventually("pod "+pod.Name+" to leave the API", func() (bool, string) {
		now, err := p.pods().Get(p.Context(), pod.Name, metav1.GetOptions{})
		status, _ := yaml.Marshal(now.Status)
		return apierrors.IsNotFound(err) || err == nil && now.UID != pod.UID, fmt.Sprint(err, string(status))
	})
	p.eventually("pod "+pod.Name+" to leave the host", func() (bool, string) {
		traces := p.sh(`docker ps -a --format '{{.Names}}' --filter "label=io.kubernetes.pod.uid=$1"
			grep "$1" /proc/mounts || true
			find /var/lib/wherry /var/log/pods /var/log/containers -maxdepth 3 -name "*$1*" -o -lname "*$1*" 2>/dev/null || true`, string(pod.UID))
		return traces == "", traces
	})
}

// podRelay leads a port on loopback to an address, since client-go's streams take no dialer that could enter the lab.
func podRelay(t *testing.T, host *lab.Host, address string) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer near.Close()
				if far, err := host.DialContext(context.Background(), "tcp", address); err == nil {
					go func() { _, _ = io.Copy(far, near); far.Close() }()
					_, _ = io.Copy(near, far)
				}
			}()
		}
	}()
	return l.Addr().String()
}

func (p *podTest) stream(ctx context.Context, name string, opts *corev1.PodExecOptions, streams remotecommand.StreamOptions) error {
	opts.Stdin, opts.Stdout, opts.Stderr, opts.TTY = streams.Stdin != nil, streams.Stdout != nil, streams.Stderr != nil, streams.Tty
	url := p.client.CoreV1().RESTClient().Post().Namespace(p.ns).Resource("pods").Name(name).SubResource("exec").VersionedParams(opts, scheme.ParameterCodec).URL()
	executor, err := remotecommand.NewSPDYExecutor(p.config, http.MethodPost, url)
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

// exec runs a script in a pod's first container, and returns its output followed by any failure.
func (p *podTest) exec(name, script string) string {
	p.Helper()
	pod, err := p.pods().Get(p.Context(), name, metav1.GetOptions{})
	p.must(err)
	var out bytes.Buffer
	opts := &corev1.PodExecOptions{Container: pod.Spec.Containers[0].Name, Command: []string{"sh", "-c", "exec 2>&1; " + script}}
	if err := p.stream(p.Context(), name, opts, remotecommand.StreamOptions{Stdout: &out}); err != nil {
		fmt.Fprint(&out, err)
	}
	return strings.TrimSpace(out.String())
}

func (p *podTest) awaitExec(name, script, want string) {
	p.Helper()
	p.eventually(script+" to print "+want, func() (bool, string) {
		got := p.exec(name, script)
		return got == want, got
	})
}

// proxy reads a path of the node's agent through the API server.
func (p *podTest) proxy(path string) []byte {
	p.Helper()
	body, err := p.client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", p.host.Name(), "proxy", path).DoRaw(p.Context())
	p.must(err)
	return body
}

func (p *podTest) setConfigMap(name string, data map[string]string) {
	p.Helper()
	client, cm := p.client.CoreV1().ConfigMaps(p.ns), &corev1.ConfigMap{Name: name, Data: data}
	_, err := client.Create(p.Context(), cm, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = client.Update(p.Context(), cm, metav1.UpdateOptions{})
	}
	p.must(err)
}

func (p *podTest) setSecret(name string, kind corev1.SecretType, key, value string) {
	p.Helper()
	secret := &corev1.Secret{Name: name, Type: kind, Data: map[string][]byte{key: []byte(value)}}
	_, err := p.client.CoreV1().Secrets(p.ns).Create(p.Context(), secret, metav1.CreateOptions{})
	p.must(err)
}

// image makes an image on the host from the lab's, with a Dockerfile's further lines.
func (p *podTest) image(name, dockerfile string) string {
	p.Helper()
	name = p.ns + "/" + name
	p.space.buildImage(p.T, name, "FROM "+lab.Image+"\n"+dockerfile)
	return name
}

// hostDir returns a new folder on the host, and a volume named "host" for it.
func (p *podTest) hostDir() (dir, volume string) {
	dir = "/var/lib/" + p.ns
	p.sh(`mkdir -p -m 777 "$1"`, dir)
	return dir, "{name: host, hostPath: {path: " + dir + "}}"
}
