package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	names "wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/test/lab"
)

func TestBuiltImagesTravel(t *testing.T) {
	t.Parallel()
	hosts := ownHosts(t, 3)
	server, node, other := hosts[0], hosts[1], hosts[2]
	server.upForOthers(t)
	node.join(t, server, server.token(t))
	other.join(t, server, server.token(t))
	n := server.namespace(t)

	// Nothing listens at this registry, so a pull fails at once.
	const app, tool = "127.0.0.1:1/team/app:1", "127.0.0.1:1/tool:1"
	build := func(on *cluster, image, says string) {
		on.buildImage(t, image, fmt.Sprintf("FROM %s\nRUN echo %s >/says\nCMD cat /says", lab.Image, says))
	}
	var count int
	// run returns what a new pod prints, or else why it waits.
	run := func(on *cluster, image string, policy corev1.PullPolicy) string {
		t.Helper()
		count++
		name := fmt.Sprint("p", count)
		n.apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: %s, restartPolicy: Never,
  containers: [{name: app, image: "%s", imagePullPolicy: %s}]}}`, name, on.Name(), image, policy))
		var why string
		n.awaitPod(name, "ends or waits for its image", func(pod *corev1.Pod) bool {
			if waiting := podFirst(pod).State.Waiting; waiting != nil && strings.Contains(waiting.Reason, "Image") {
				why = waiting.Message
			}
			return why != "" || podinfo.Ended(pod)
		})
		if why != "" {
			n.kubectl("delete", "pod", name, "--force")
			return why
		}
		return n.kubectl("logs", name)
	}
	gives := func(on *cluster, image string, policy corev1.PullPolicy, want string) {
		t.Helper()
		if got := run(on, image, policy); !strings.Contains(got, want) {
			t.Errorf("%s on %s with %s: got %q, want %q", image, on.Name(), policy, got, want)
		}
	}
	const ifNotPresent, noPull = corev1.PullIfNotPresent, "connection refused"

	build(server, app, "first")
	gives(node, app, corev1.PullAlways, noPull)
	gives(node, app, corev1.PullNever, "imagePullPolicy is Never")
	must(t, expect(node.run(t, "docker", "images", "--quiet", "wherry.dev/copy"), "", nil))
	gives(node, app, ifNotPresent, "first")
	build(server, app, "second")
	gives(node, app, ifNotPresent, "second")
	must(t, expect(node.run(t, "docker", "images", "--quiet", app), "", nil))

	t.Log("a node's own tag stays its own")
	build(other, app, "mine")
	gives(other, app, ifNotPresent, "mine")
	gives(node, app, ifNotPresent, "second")

	t.Log("a node gets only the images of its own pods")
	id := server.run(t, "docker", "inspect", "--format={{.Id}}", app)
	for _, tc := range []struct{ node, image, want string }{
		{node.Name(), app, id},
		{other.Name(), app, "Forbidden"},
		{node.Name(), lab.Image, "Forbidden"},
		{node.Name(), app + "@" + server.run(t, "docker", "inspect", "--format={{.Id}}", lab.Image), "built again"},
	} {
		got, err := n.tryKubectl("", "get", "--as", names.NodeUserPrefix+tc.node, "--as-group", "system:nodes",
			"--raw", fmt.Sprintf("/api/v1/namespaces/%s/pods/p%d/image/%s", n.name, count, tc.image))
		if !strings.Contains(fmt.Sprint(got, err), tc.want) {
			t.Errorf("%s asks for %s: got %.200q, %v, want %q", tc.node, tc.image, got, err, tc.want)
		}
	}

	if got, err := n.tryKubectl("", "get", "--raw", fmt.Sprintf("/api/v1/namespaces/%s/pods/p%d/image/%s", n.name, count, app)); !strings.Contains(fmt.Sprint(err), "only its own node") {
		t.Errorf("a user who may read everything got %q, %v", got, err)
	}

	t.Log("what came from a registry stays where it is, under any name")
	pushed := server.pushToOwnRegistry(t, "private:1")
	server.run(t, "sh", "-ec", `docker pull -q "$0"; docker tag "$0" 127.0.0.1:1/renamed:1`, pushed)
	gives(node, pushed, ifNotPresent, noPull)
	gives(node, "127.0.0.1:1/renamed:1", ifNotPresent, noPull)

	t.Log("another node's images travel once it is a builder, and its last copy outlasts it")
	build(other, tool, "hammer")
	gives(server, tool, ifNotPresent, noPull)
	n.kubectl("label", "node", other.Name(), names.BuilderLabel+"=true")
	eventually(t, "the server's agent knows of the new builder", func() error { return expect(run(server, tool, ifNotPresent), "hammer", nil) })
	gives(node, app, ifNotPresent, "mine")
	must(t, other.process.Signal(syscall.SIGTERM))
	must(t, other.process.Wait(t.Context()))
	gives(server, tool, ifNotPresent, "hammer")
	gives(node, app, ifNotPresent, "mine")
	gives(node, tool, ifNotPresent, "the builder host-3 cannot be asked")
}

// pushToOwnRegistry puts a new image in a registry on the host's loopback, and leaves it nowhere else.
func (c *cluster) pushToOwnRegistry(t *testing.T, name string) (image string) {
	t.Helper()
	const address = "127.0.0.1:15000"
	c.run(t, "sh", "-ec", `echo "$0" >/run/registry.yaml`, `{version: "0.1", http: {addr: "`+address+`"}, storage: {inmemory: {}}}`)
	registry, err := c.Start(t.Context(), "docker-registry", "serve", "/run/registry.yaml")
	must(t, err)
	must(t, registry.WaitForOutput(t.Context(), "listening on"))
	image = address + "/" + name
	c.buildImage(t, image, "FROM "+lab.Image+"\nENV FROM=registry")
	c.run(t, "sh", "-ec", `docker push -q "$0"; docker rmi "$0"`, image)
	return image
}
