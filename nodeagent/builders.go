package nodeagent

import (
	"context"
	"encoding/json"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/images"
)

// findTimeout is a little more than the server gives a builder. A node that is cut off waits it out, and then
// restarts a container from what it has.
const findTimeout = 7 * time.Second

// builders reaches the images of other nodes through the server, in the name of a pod.
type builders struct {
	*agent
	pod *corev1.Pod
}

func (a *agent) buildersFor(pod *corev1.Pod) images.Builders { return builders{a, pod} }

func (b builders) request(image string) *rest.Request {
	return b.api.CoreV1().RESTClient().Get().Namespace(b.pod.Namespace).Resource("pods").Name(b.pod.Name).SubResource(cluster.ImageSubresource).Suffix(image)
}

func (b builders) Find(ctx context.Context, name string) (image cluster.BuiltImage, _ error) {
	nodes := b.api.all.Core().V1().Nodes()
	all, _ := nodes.Lister().List(labels.Everything()) // A cache cannot fail.
	if nodes.Informer().HasSynced() && !slices.ContainsFunc(all, func(node *corev1.Node) bool { return node.Name != b.NodeName && cluster.IsBuilder(node) }) {
		return image, engine.ErrNotFound
	}
	ctx, cancel := context.WithTimeout(ctx, findTimeout)
	defer cancel()
	result := b.request(name).MaxRetries(0).Do(ctx)
	if err := result.Error(); apierrors.IsNotFound(err) {
		return image, engine.ErrNotFound
	} else if err != nil {
		return image, err
	}
	body, _ := result.Raw()
	err := json.Unmarshal(body, &image)
	return image, err
}

func (b builders) Open(ctx context.Context, name, digest string) (io.ReadCloser, error) {
	return b.request(name + "@" + digest).Stream(ctx)
}
