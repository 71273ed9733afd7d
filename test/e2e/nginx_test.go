package e2e

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"wherry.dev/wherry/internal/pki"
)

func TestTheShippedNginxConfigurationFrontsTheAPI(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 2)
	server, node := hosts[0], hosts[1]
	front, dir := server.outside.Addr().String(), t.TempDir()
	server.up(t, "--api-address", front)
	must(t, expect(server.config.Host, "https://"+front+":6443", nil))

	root, err := pki.NewRoot("front")
	must(t, err)
	authority, err := pki.LoadAuthority(root)
	must(t, err)
	pair, err := authority.Issue(pki.Server("front", front))
	must(t, err)
	shipped, err := os.ReadFile("../../config/nginx/nginx.conf")
	must(t, err)
	// Only its first server exists, so nginx must pass over the other two.
	for name, content := range map[string][]byte{
		"nginx.conf": []byte(strings.ReplaceAll(string(shipped), "/etc/nginx/wherry", dir)), "front.pem": pair.Cert, "front.key": pair.Key, "ca.crt": server.config.CAData,
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	_, err = server.outside.Run(t.Context(), "sh", "-ec", `mkdir /var/lib/nginx /var/log/nginx; nginx -c "$0" >/var/log/nginx/start 2>&1 || { cat /var/log/nginx/start >&2; exit 1; }`, filepath.Join(dir, "nginx.conf"))
	must(t, err)

	node.join(t, server, server.token(t))
	n := server.namespace(t)
	n.apply(sleeper("pod", node.Name()))
	n.awaitPod("pod", "is ready", isReady)
	n.kubectl("create", "rolebinding", "user", "--clusterrole=edit", "--serviceaccount="+n.name+":default")
	withToken := &rest.Config{
		Host: "https://" + front + ":8443", BearerToken: n.kubectl("create", "token", "default"),
		CAData: root.Cert, Dial: server.DialContext,
	}
	for name, config := range map[string]*rest.Config{"passed": server.config, "ended": withToken} {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		client := kubernetes.NewForConfigOrDie(config).CoreV1()
		watch, err := client.ConfigMaps(n.name).Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name})
		must(t, err)
		_, err = client.ConfigMaps(n.name).Create(ctx, &corev1.ConfigMap{Name: name}, metav1.CreateOptions{})
		must(t, err)
		if event := <-watch.ResultChan(); event.Type != "ADDED" {
			t.Errorf("with TLS %s, the watch gave %v", name, event)
		}

		// The WebSocket library dials by itself.
		relayed := rest.CopyConfig(config)
		relayed.Host, relayed.ServerName = "https://"+podRelay(t, server.Host, strings.TrimPrefix(config.Host, "https://")), front
		executor, err := remotecommand.NewWebSocketExecutor(relayed, "GET", relayed.Host+"/api/v1/namespaces/"+n.name+"/pods/pod/exec?command=cat&stdin=true&stdout=true")
		must(t, err)
		var echoed strings.Builder
		err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: strings.NewReader(name), Stdout: &echoed})
		must(t, expect(echoed.String(), name, err))
	}
}
