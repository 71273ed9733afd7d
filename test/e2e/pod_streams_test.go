package e2e

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	clientexec "k8s.io/client-go/util/exec"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	clusterfacts "wherry.dev/wherry/internal/cluster"
)

func TestPodLogOptions(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app, args: ['seq 3; IDLE']}]`)
	pod := p.ready("p")
	p.eventually("the log", func() (bool, string) {
		log := p.logs("p", corev1.PodLogOptions{})
		return log == "1\n2\n3", log
	})
	p.equal("the tail", p.logs("p", corev1.PodLogOptions{TailLines: new(int64(1))}), "3")
	p.equal("no tail", p.logs("p", corev1.PodLogOptions{TailLines: new(int64(0))}), "")
	p.equal("a limit", p.logs("p", corev1.PodLogOptions{LimitBytes: new(int64(3)), Follow: true}), "1\n2")
	p.equal("recent lines", p.logs("p", corev1.PodLogOptions{SinceSeconds: new(int64(3600))}), "1\n2\n3")
	p.equal("future lines", p.logs("p", corev1.PodLogOptions{SinceTime: &metav1.Time{Time: pod.CreationTimestamp.AddDate(1, 0, 0)}}), "")
	p.contains("timestamps", p.logs("p", corev1.PodLogOptions{Timestamps: true}), "Z 1\n")
	p.contains("what log shippers read", p.sh(`cat /var/log/containers/p_$1_app-$2.log /var/log/pods/$1_p_$3/app/0.log`, p.ns, podContainerID(pod), string(pod.UID)), `"log":"3\n"`)
}

func TestPodLogArrivesWholeOverWebSocket(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app, args: ['seq 3; IDLE']}]`)
	p.ready("p")
	url := p.pods().GetLogs("p", &corev1.PodLogOptions{}).URL()
	url.Scheme = "wss"
	config, err := websocket.NewConfig(url.String(), p.config.Host)
	p.must(err)
	config.TlsConfig, err = rest.TLSConfigFor(p.config)
	p.must(err)
	p.eventually("the log", func() (bool, string) {
		socket, err := config.DialContext(t.Context())
		p.must(err)
		defer socket.Close()
		log, err := io.ReadAll(socket)
		return err == nil && string(log) == "1\n2\n3\n", fmt.Sprintf("%q, %v", log, err)
	})
}

func TestPodLogIsFollowedAcrossRotations(t *testing.T) {
	p := newPodTest(t)
	// Each burst is 6 MiB, and waits until the one before it has been read.
	const bursts, lines = 4, 600
	p.create("p", fmt.Sprintf(`
restartPolicy: Never
containers:
- name: app
  args: ['for b in $(seq %d); do until [ -e /tmp/$b ]; do sleep 0.1; done; seq %d | awk "{printf \"%%d %%10000s\n\", \$1, 0}"; done']`, bursts, lines))
	id := podContainerID(p.ready("p"))
	log, err := p.pods().GetLogs("p", &corev1.PodLogOptions{Follow: true}).Stream(t.Context())
	p.must(err)
	defer log.Close()
	scanner := bufio.NewScanner(log)
	for burst := 1; burst <= bursts; burst++ {
		p.exec("p", "touch /tmp/"+strconv.Itoa(burst))
		for line := 1; line <= lines; line++ {
			if !scanner.Scan() || !strings.HasPrefix(scanner.Text(), strconv.Itoa(line)+" ") {
				t.Fatalf("line %d of burst %d is %.20q (%v)", line, burst, scanner.Text(), scanner.Err())
			}
		}
	}
	if scanner.Scan() || scanner.Err() != nil {
		t.Errorf("the log did not end with its container: %v", scanner.Err())
	}
	p.equal("log files", p.sh(`find "/var/lib/docker/containers/$1" -name '*.log*' -size -12M | wc -l`, id), "3")
}

type podTerminal chan *remotecommand.TerminalSize

func (t podTerminal) Next() *remotecommand.TerminalSize { return <-t }

func TestPodExec(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app}]`)
	p.ready("p")

	var out, errOut bytes.Buffer
	input := strings.Repeat("data", 1<<18)
	err := p.stream(t.Context(), "p", &corev1.PodExecOptions{Command: []string{"sh", "-c", "cat; echo oops >&2; exit 7"}},
		remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &out, Stderr: &errOut})
	if exit, ok := errors.AsType[clientexec.CodeExitError](err); !ok || exit.Code != 7 || out.String() != input || errOut.String() != "oops\n" {
		t.Errorf("got %v, %d of %d bytes and %q, want status 7, all of them and oops", err, out.Len(), len(input), &errOut)
	}

	out.Reset()
	terminal := make(podTerminal, 1)
	defer close(terminal)
	terminal <- &remotecommand.TerminalSize{Width: 111, Height: 33}
	p.must(p.stream(t.Context(), "p", &corev1.PodExecOptions{Command: []string{"timeout", "60", "sh", "-c", `until [ "$(stty size 2>/dev/null)" = "33 111" ]; do sleep 0.1; done; echo sized`}},
		remotecommand.StreamOptions{Stdout: &out, Tty: true, TerminalSizeQueue: terminal}))
	p.equal("the terminal", out.String(), "sized\r\n")
}

func TestPodStreamsWithKubectl(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `
terminationGracePeriodSeconds: 1
containers: [{name: app, stdin: true, args: ['httpd -p 127.0.0.1:80 -h /etc; while read line; do echo "heard $line"; done']}]`)
	p.ready("p")
	dir, _ := p.hostDir()
	for n, websockets := range []string{"true", "false"} {
		got := p.sh(`
			unset KUBECONFIG; export KUBECTL_REMOTE_COMMAND_WEBSOCKETS=$3 KUBECTL_PORT_FORWARD_WEBSOCKETS=$3; cd "$2"
			await() { timeout 60 sh -c "until $1; do sleep 0.1; done"; }
			kubectl -n "$1" cp /bin/busybox p:/tmp/copy
			kubectl -n "$1" cp p:/tmp/copy "$3" > /dev/null
			cmp "$3" /bin/busybox && echo copied
			kubectl -n "$1" exec p -- sh -c 'exit 7' 2> /dev/null || echo "status $?"

			kubectl -n "$1" port-forward p "$4:80" > forward 2>&1 & forward=$!
			mkfifo "in$3"; kubectl -n "$1" attach -iq p < "in$3" > attach 2>&1 & attach=$!
			trap 'kill $forward $attach' EXIT
			exec 3> "in$3"; echo "$3" >&3
			await 'grep -q Forwarding forward && grep -q heard attach'
			for file in group group; do busybox wget -qO- "http://127.0.0.1:$4/$file" | tail -1; done
			cat attach`, p.ns, dir, websockets, strconv.Itoa(18090+n))
		p.equal("with WebSockets "+websockets, got, "copied\nstatus 7\nnogroup:x:65534:\nnogroup:x:65534:\nheard "+websockets)
	}
}

func TestPodIsMeasured(t *testing.T) {
	p := newPodTest(t)
	p.create("p", `containers: [{name: app, args: ['trap exit TERM; while :; do :; done'], resources: {requests: {cpu: 1m}, limits: {cpu: 50m}}}]`)
	p.ready("p")
	p.eventually("a rate near the pod's limit", func() (bool, string) {
		var summary statsapi.Summary
		body := p.proxy("stats/summary")
		p.must(json.Unmarshal(body, &summary))
		for _, pod := range summary.Pods {
			if pod.PodRef.Namespace == p.ns {
				c := pod.Containers[0]
				return *c.CPU.UsageNanoCores > 10e6 && *c.CPU.UsageNanoCores < 100e6 && *c.Memory.WorkingSetBytes > 0 && *summary.Node.CPU.UsageNanoCores > 0, string(body)
			}
		}
		return false, string(body)
	})
	p.contains("/metrics/resource", string(p.proxy("metrics/resource")), `container_memory_working_set_bytes{container="app",namespace="`+p.ns, "node_cpu_usage_seconds_total")
	p.contains("/metrics/cadvisor", string(p.proxy("metrics/cadvisor")), "container_cpu_cfs_throttled_periods_total{", "container_network_receive_bytes_total{")
	p.contains("/metrics", string(p.proxy("metrics")), "kubelet_running_pods", "go_goroutines")
}

func TestPodPortOfTheAgentAdmitsOnlyThoseWithRights(t *testing.T) {
	p := newPodTest(t)
	token := func(account string) string {
		accounts := p.client.CoreV1().ServiceAccounts(p.ns)
		_, err := accounts.Create(t.Context(), &corev1.ServiceAccount{Name: account}, metav1.CreateOptions{})
		p.must(err)
		reply, err := accounts.CreateToken(t.Context(), account, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		p.must(err)
		return reply.Status.Token
	}
	meta := metav1.ObjectMeta{Name: p.ns}
	_, err := p.client.RbacV1().ClusterRoles().Create(t.Context(), &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"nodes/metrics", "nodes/proxy"}, Verbs: []string{"get"}},
	}}, metav1.CreateOptions{})
	p.must(err)
	_, err = p.client.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: p.ns},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: p.ns, Name: "monitor"}},
	}, metav1.CreateOptions{})
	p.must(err)

	client := &http.Client{Transport: &http.Transport{DialContext: p.host.DialContext, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	defer client.CloseIdleConnections()
	paths := []string{"/metrics", "/pods", "/stats/summary", "/exec/a/b/c?command=id&output=1"}
	for caller, tc := range map[string]struct{ token, want string }{
		"a stranger":         {"", "[401 401 401 401]"},
		"a forged token":     {"forged", "[401 401 401 401]"},
		"a pod":              {token("nobody"), "[403 403 403 403]"},
		"a monitoring agent": {token("monitor"), "[200 200 403 403]"},
	} {
		p.eventually(caller+" to get "+tc.want, func() (bool, string) {
			var statuses []int
			for _, path := range paths {
				req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+net.JoinHostPort(p.host.Addr().String(), strconv.Itoa(clusterfacts.AgentPort))+path, nil)
				p.must(err)
				req.Header.Set("Authorization", "Bearer "+tc.token)
				reply, err := client.Do(req)
				p.must(err)
				reply.Body.Close()
				statuses = append(statuses, reply.StatusCode)
			}
			return fmt.Sprint(statuses) == tc.want, fmt.Sprint(statuses)
		})
	}
}
