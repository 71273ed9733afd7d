package e2e

import (
	"io/fs"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/rest"
)

func TestEachCallerAgainstEachPort(t *testing.T) {
	t.Parallel()
	c := ownHost(t)
	c.up(t)
	n := c.namespace(t)

	var listening []string
	for line := range strings.Lines(c.run(t, "ss", "--no-header", "--listening", "--numeric", "--processes", "--tcp", "--udp", "--unix")) {
		if strings.Contains(line, `"wherry"`) {
			listening = append(listening, path.Base(strings.Fields(line)[4]))
		}
	}
	agent := net.JoinHostPort(c.Addr().String(), "10250")
	dns := n.kubectl("get", "--namespace=kube-system", "service/kube-dns", "-o", "jsonpath={.spec.clusterIP}")
	others := slices.DeleteFunc(listening, func(address string) bool { return strings.HasPrefix(address, dns+":") })
	if diff := cmp.Diff([]string{"*:6443", agent, "control.sock"}, slices.Sorted(slices.Values(others))); diff != "" {
		t.Errorf("listeners besides DNS (-want +got):\n%s", diff)
	}
	must(t, expect(c.run(t, "stat", "--printf=%a %U ", "/var/lib/wherry", "/var/lib/wherry/control.sock"), "700 root 600 root ", nil))

	token := func(role string) *rest.Config {
		if role != "default" {
			n.kubectl("create", "serviceaccount", role)
			n.kubectl("create", "clusterrolebinding", role, "--clusterrole="+role, "--serviceaccount="+n.name+":"+role)
		}
		return &rest.Config{BearerToken: n.kubectl("create", "token", role)}
	}
	nodeFile := c.VarLib("wherry", "certificates", "node-client.pem")
	for caller, tc := range map[string]struct {
		config *rest.Config
		// api is the answer to a list of all Nodes, and agent to any request of the agent.
		api, agent int
	}{
		"anonymous":       {&rest.Config{}, 401, 401},
		"service account": {token("default"), 403, 403},
		"viewer":          {token("view"), 403, 403},
		"editor":          {token("edit"), 403, 403},
		"node":            {&rest.Config{CertFile: nodeFile, KeyFile: nodeFile}, 200, 403},
		"administrator":   {rest.CopyConfig(c.config), 200, 200},
	} {
		tc.config.CAData, tc.config.Dial = c.config.CAData, c.outside.DialContext
		client, err := rest.HTTPClientFor(tc.config)
		must(t, err)
		for url, want := range map[string]int{
			net.JoinHostPort(c.Addr().String(), "6443") + "/api/v1/nodes": tc.api,
			agent + "/pods": tc.agent, agent + "/metrics": tc.agent, agent + "/stats/summary": tc.agent,
		} {
			response, err := client.Get("https://" + url)
			must(t, err)
			must(t, response.Body.Close())
			if response.StatusCode != want {
				t.Errorf("%s at %s: got %d, want %d", caller, url, response.StatusCode, want)
			}
		}
	}
}

func TestASecretIsNowhereOnDiskOrInTheOpen(t *testing.T) {
	t.Parallel()
	const secret = "correct-horse-battery"
	c := ownHost(t)
	c.up(t, "--verbosity=10")
	n := c.namespace(t)
	n.kubectl("create", "secret", "generic", "password", "--from-literal=password="+secret)
	n.apply(`
apiVersion: v1
kind: Pod
metadata: {name: user}
spec:
  volumes: [{name: password, secret: {secretName: password}}]
  containers: [{name: main, image: "busybox:lab", command: [sleep, "600"], volumeMounts: [{name: password, mountPath: /secret}]}]
`)
	n.awaitPod("user", "is ready", isReady)
	must(t, expect(n.kubectl("exec", "user", "--", "cat", "/secret/password"), secret, nil))
	token := n.kubectl("exec", "user", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
	must(t, expect(n.kubectl("--kubeconfig=/dev/null", "--server="+c.config.Host, "--insecure-skip-tls-verify", "--token="+token,
		"auth", "whoami", "-o", "jsonpath={.status.userInfo.username}"), "system:serviceaccount:"+n.name+":default", nil))

	places := map[string]string{
		"the log":          c.process.Output(),
		"Events":           n.kubectl("get", "events", "--all-namespaces", "-o", "yaml"),
		"Docker's records": c.run(t, "sh", "-c", "docker inspect $(docker ps --quiet)"),
	}
	// From outside the host its disk is seen without the mounts on top, so without tmpfs.
	must(t, filepath.WalkDir(c.VarLib("wherry"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path) // It may be a temporary one.
			places[path] = string(content)
		}
		return err
	}))
	for place, content := range places {
		if strings.Contains(content, secret) || strings.Contains(content, token) {
			t.Errorf("the Secret or the token is in %s", place)
		}
	}
	if open := c.run(t, "find", "/var/lib/wherry", "/var/lib/home/.kube/config", "-path", "*/agent", "-prune", "-o", "-perm", "/077", "-print"); open != "" {
		t.Errorf("others can read:\n%s", open)
	}
}
