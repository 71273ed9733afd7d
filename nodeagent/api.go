package nodeagent

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"wherry.dev/wherry/internal/readahead"
)

// api is the agent's view of the API: only what concerns its node.
type api struct {
	kubernetes.Interface
	// leases has a rate limit of its own, so that a burst of pods cannot make the node look dead.
	leases       coordinationclient.LeaseInterface
	all, ownPods informers.SharedInformerFactory
}

func newAPI(config *rest.Config, node string) (*api, error) {
	config = rest.CopyConfig(config)
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
	config.Wrap(readahead.Wrap)
	if config.QPS == 0 {
		config.QPS, config.Burst = 200, 400 // client-go's default of 5 would slow the start of a few pods.
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making the node's API client: %w", err)
	}
	leases, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("making the node's API client: %w", err)
	}
	factory := func(selector fields.Selector) informers.SharedInformerFactory {
		return informers.NewSharedInformerFactoryWithOptions(client, 0,
			informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.FieldSelector = selector.String() }),
			informers.WithTransform(cache.TransformStripManagedFields()))
	}
	return &api{
		Interface: client, leases: leases.Leases(corev1.NamespaceNodeLease),
		all:     factory(fields.Everything()),
		ownPods: factory(fields.OneTermEqualSelector("spec.nodeName", node)),
	}, nil
}

func (a *api) runInformers(ctx context.Context) {
	for _, factory := range []informers.SharedInformerFactory{a.all, a.ownPods} {
		factory.StartWithContext(ctx)
		defer factory.Shutdown()
	}
	<-ctx.Done()
}

// runtimeHandler asks each time, since few pods name a RuntimeClass and a watch would cost every node.
func (a *api) runtimeHandler(ctx context.Context, class string) (string, error) {
	list, err := a.NodeV1().RuntimeClasses().List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, class).String()})
	if err != nil {
		return "", err
	} else if len(list.Items) == 0 {
		return "", fmt.Errorf("there is no RuntimeClass %q", class)
	}
	return list.Items[0].Handler, nil
}
