package core

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilproxy "k8s.io/apimachinery/pkg/util/proxy"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/nodeclient"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

const (
	// builderTimeout is how long a builder that hangs can hold up the start of a container elsewhere.
	builderTimeout  = 5 * time.Second
	mostAnswerBytes = 4 << 10
)

// builtImages serves cluster.ImageSubresource. It asks the builders each time, so there is no list that could lag
// behind a build, and nodes need neither trust nor reach each other.
type builtImages struct {
	registry *registry.Registry
	agents   *nodeclient.Client
}

func addBuiltImages(v *registry.Version, agents *nodeclient.Client) {
	registry.AddConnection(v, registry.Connection[*corev1.PodProxyOptions]{
		Path: "pods/" + cluster.ImageSubresource, Methods: []string{http.MethodGet}, Subpaths: true,
		Connect: builtImages{registry: v.Registry, agents: agents}.connect,
	})
}

func (b builtImages) connect(ctx context.Context, podName string, o *corev1.PodProxyOptions, responder rest.Responder) (http.Handler, error) {
	pod, err := registry.Get[*corev1.Pod](ctx, b.registry, request.NamespaceValue(ctx), podName)
	if err != nil {
		return nil, err
	}
	name, digest, wantsArchive := strings.Cut(strings.TrimPrefix(o.Path, "/"), "@")
	// A role that may read everything in a namespace is not meant to download the builders' images. Nor has the
	// authorizer seen this very pod: one of the same name may just have moved to another node.
	if caller, ok := request.UserFrom(ctx); !ok || pod.Spec.NodeName == "" || caller.GetName() != cluster.NodeUserPrefix+pod.Spec.NodeName {
		return nil, apierrors.NewForbidden(corev1.Resource("pods"), podName, errors.New("only its own node may get its images"))
	}
	if !mayCopy(pod, name) {
		return nil, apierrors.NewForbidden(corev1.Resource("pods"), podName, fmt.Errorf("it runs no image %q with imagePullPolicy IfNotPresent", name))
	}
	image, err := b.newest(ctx, name, pod.Spec.NodeName)
	switch {
	case err != nil:
		return nil, err
	case !wantsArchive:
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(image) // It fails only if the caller has gone.
		}), nil
	case digest != image.Digest:
		return nil, apierrors.NewConflict(corev1.Resource("images"), name, errors.New("it has been built again"))
	}
	target, err := b.agents.Target(ctx, image.Node, cluster.BuiltImagesPath+name+"@"+digest)
	if err != nil {
		return nil, err
	}
	return utilproxy.NewUpgradeAwareHandler(target.URL, target.Transport, false, false, utilproxy.NewErrorResponder(responder)), nil
}

// mayCopy also keeps the name, which is any text to the pod's validation, from leading to another path of the agent.
func mayCopy(pod *corev1.Pod, image string) bool {
	for c := range podspec.Containers(&pod.Spec) {
		if c.Image == image && c.ImagePullPolicy == corev1.PullIfNotPresent {
			return !slices.ContainsFunc(strings.Split(image, "/"), func(part string) bool { return strings.Trim(part, ".") == "" })
		}
	}
	return false
}

// newest returns the latest build of a name that a node can run. It says NotFound only if every builder has answered.
func (b builtImages) newest(ctx context.Context, name, receiver string) (newest cluster.BuiltImage, _ error) {
	nodes, err := registry.List[*corev1.Node](ctx, b.registry, "")
	if err != nil {
		return newest, err
	}
	var architecture string
	offers, errs := make([]cluster.BuiltImage, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		if node.Name == receiver {
			architecture = node.Status.NodeInfo.Architecture
		} else if cluster.IsBuilder(node) {
			asking.Go(func() { offers[i], errs[i] = b.ask(ctx, node, name) })
		}
	}
	asking.Wait()

	var problems []string
	var unsure bool
	for i, offer := range offers {
		switch {
		case errs[i] != nil:
			unsure = true
			problems = append(problems, fmt.Sprintf("the builder %s cannot be asked: %v", nodes[i].Name, errs[i]))
		case offer.Digest == "":
		case offer.Architecture != architecture:
			problems = append(problems, fmt.Sprintf("the image on %s is for %s: build it with --platform linux/%s", offer.Node, offer.Architecture, architecture))
		case newest.Digest == "" || offer.Tagged.After(newest.Tagged):
			newest = offer
		}
	}
	switch {
	case newest.Digest != "":
		newest.Unsure = unsure
		return newest, nil
	case len(problems) > 0:
		return newest, apierrors.NewServiceUnavailable(strings.Join(problems, "; "))
	}
	return newest, apierrors.NewNotFound(corev1.Resource("images"), name)
}

// ask returns no digest if the builder has built no image of that name.
func (b builtImages) ask(ctx context.Context, builder *corev1.Node, name string) (image cluster.BuiltImage, _ error) {
	if !cluster.IsReady(builder) {
		return image, errors.New("it is not Ready")
	}
	ctx, cancel := context.WithTimeout(ctx, builderTimeout)
	defer cancel()
	target, err := b.agents.Target(ctx, builder.Name, cluster.BuiltImagesPath+name)
	if err != nil {
		return image, err
	}
	question, err := http.NewRequestWithContext(ctx, http.MethodGet, target.URL.String(), nil)
	if err != nil {
		return image, err
	}
	answer, err := target.Transport.RoundTrip(question)
	if err != nil {
		return image, err
	}
	defer answer.Body.Close()
	body, err := io.ReadAll(io.LimitReader(answer.Body, mostAnswerBytes))
	switch {
	case err != nil || answer.StatusCode == http.StatusNotFound:
		return image, err
	case answer.StatusCode != http.StatusOK:
		return image, errors.New(strings.TrimSpace(string(body)))
	}
	err = json.Unmarshal(body, &image)
	image.Node = builder.Name
	return image, err
}
