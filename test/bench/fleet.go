package main

import (
	"cmp"
	"context"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/user"
	appsinformers "k8s.io/client-go/informers/apps/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
	"wherry.dev/wherry/internal/simnode"
	"wherry.dev/wherry/test/lab"
)

const (
	// kubeletBeat is how often upstream's nodes renew their Leases.
	kubeletBeat     = 10 * time.Second
	rolloutPatience = 10 * time.Minute
)

// manyPods has room for a thousand nodes.
var manyPods = netip.MustParsePrefix("10.64.0.0/14")

// A fleet is a session with simulated nodes.
type fleet struct {
	session
	config *rest.Config
	// background is the context of all that runs until the fleet is closed.
	background context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup
}

// newFleet returns once the nodes can take pods. The caller must close it, even after an error.
func newFleet(ctx context.Context, host *lab.Host, s system, nodes int) (f *fleet, err error) {
	f = &fleet{host: host}
	// When the server restarts, every node would complain.
	f.background, f.stop = context.WithCancel(klog.NewContext(ctx, logr.Discard()))
	if f.config, err = f.connect(ctx, s); err != nil {
		return f, err
	}
	for i := range nodes {
		node, err := f.register(ctx, i)
		if err != nil {
			return f, err
		}
		if s.isUpstream {
			node.Beat = kubeletBeat
		} else {
			f.running.Go(func() { node.Listen(f.background) })
		}
		f.running.Go(func() { node.Run(f.background) })
	}
	return f, wait.PollUntilContextCancel(ctx, time.Second, false, func(ctx context.Context) (bool, error) {
		all, err := f.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		return err == nil && !slices.ContainsFunc(all.Items, func(n corev1.Node) bool { return len(n.Spec.Taints) > 0 }), err
	})
}

func (f *fleet) close() {
	f.stop()
	f.running.Wait()
}

func nodeName(number int) string { return fmt.Sprint("node-", number) }

// register gets a node a certificate through the API. It leaves the first range of pod addresses to a real agent.
func (f *fleet) register(ctx context.Context, number int) (*simnode.Node, error) {
	name, own, requests := nodeName(number), rest.CopyConfig(f.config), f.client.CertificatesV1().CertificateSigningRequests()
	private, key, err := pki.NewKey()
	if err != nil {
		return nil, err
	}
	r := &certificatesv1.CertificateSigningRequest{Name: name, Spec: certificatesv1.CertificateSigningRequestSpec{
		SignerName: certificatesv1.KubeAPIServerClientKubeletSignerName, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth},
	}}
	if r.Spec.Request, err = certutil.MakeCSR(private, &pkix.Name{CommonName: cluster.NodeUserPrefix + name, Organization: []string{user.NodesGroup}}, nil, nil); err != nil {
		return nil, err
	}
	_, createErr := requests.Create(ctx, r, metav1.CreateOptions{})
	// Upstream may have approved it by now.
	approval := []byte(`{"status": {"conditions": [{"type": "Approved", "status": "True"}]}}`)
	if _, err := requests.Patch(ctx, name, types.MergePatchType, approval, metav1.PatchOptions{}, "approval"); errors.Join(createErr, err) != nil {
		return nil, errors.Join(createErr, err)
	}
	if err := wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, time.Minute, false, func(ctx context.Context) (bool, error) {
		issued, err := requests.Get(ctx, name, metav1.GetOptions{})
		own.CertData, own.KeyData = issued.Status.Certificate, key
		return len(own.CertData) > 0, err
	}); err != nil {
		return nil, fmt.Errorf("waiting for the certificate of %s: %w", name, err)
	}
	if err := requests.Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
		return nil, err
	}
	return simnode.Register(ctx, own, name, number+1, manyPods)
}

// count follows how many objects have come to match a selector since the call, and how many did before.
func (f *fleet) count(ctx context.Context, client cache.Getter, resource string, example runtime.Object, selector fields.Selector) (*atomic.Int64, error) {
	count := new(atomic.Int64)
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client, resource, "", selector), ObjectType: example,
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: func(any) { count.Add(1) }},
	})
	f.running.Go(func() { informer.RunWithContext(klog.NewContext(ctx, logr.Discard())) })
	cache.WaitFor(ctx, "", informer.HasSyncedChecker())
	return count, ctx.Err()
}

func newDeployment(name string, replicas int) *appsv1.Deployment {
	t := template(name)
	return &appsv1.Deployment{
		Name: name,
		Spec: appsv1.DeploymentSpec{Replicas: new(int32(replicas)), Selector: &metav1.LabelSelector{MatchLabels: t.Labels}, Template: t},
	}
}

func newService(name, app string) *corev1.Service {
	return &corev1.Service{Name: name, Spec: corev1.ServiceSpec{Selector: template(app).Labels, Ports: []corev1.ServicePort{{Port: port}}}}
}

// bind makes one Deployment, and returns the time until all its pods have a node.
func (f *fleet) bind(ctx context.Context, replicas int) (time.Duration, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	bound, err := f.count(ctx, f.client.CoreV1().RESTClient(), "pods", &corev1.Pod{}, fields.OneTermNotEqualSelector("spec.nodeName", ""))
	if err != nil {
		return 0, err
	}
	began := time.Now()
	if _, err := f.client.AppsV1().Deployments(namespace).Create(ctx, newDeployment("large", replicas), metav1.CreateOptions{}); err != nil {
		return 0, err
	}
	err = wait.PollUntilContextCancel(ctx, 10*time.Millisecond, false, func(context.Context) (bool, error) { return bound.Load() >= int64(replicas), nil })
	return time.Since(began), err
}

// expose makes Deployments with a Service each, from eight clients, and waits until every pod in the namespace is Ready.
func (f *fleet) expose(ctx context.Context, count, replicas int) error {
	var clients errgroup.Group
	clients.SetLimit(8)
	for i := range count {
		clients.Go(func() error {
			name := fmt.Sprint("small-", i)
			_, deploymentErr := f.client.AppsV1().Deployments(namespace).Create(ctx, newDeployment(name, replicas), metav1.CreateOptions{})
			_, serviceErr := f.client.CoreV1().Services(namespace).Create(ctx, newService(name, name), metav1.CreateOptions{})
			return errors.Join(deploymentErr, serviceErr)
		})
	}
	if err := clients.Wait(); err != nil {
		return err
	}
	return f.awaitRollouts(ctx, namespace)
}

// awaitRollouts watches, since listing thousands of Deployments again and again would count as the server's work.
func (f *fleet) awaitRollouts(ctx context.Context, namespace string) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	informer := appsinformers.NewDeploymentInformer(f.client, namespace, 0, nil)
	if err := informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) { cancel(err) }); err != nil {
		return err
	}
	f.running.Go(func() { informer.RunWithContext(klog.NewContext(ctx, logr.Discard())) })
	if wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, rolloutPatience, false, func(context.Context) (bool, error) {
		return informer.HasSynced() && !slices.ContainsFunc(informer.GetStore().List(), func(obj any) bool {
			d := obj.(*appsv1.Deployment)
			return d.Status.ObservedGeneration < d.Generation || min(d.Status.ReadyReplicas, d.Status.UpdatedReplicas) < max(*d.Spec.Replicas, d.Status.Replicas)
		}), nil
	}) != nil {
		return fmt.Errorf("waiting for the Deployments of %s: %w", namespace, cmp.Or(context.Cause(ctx), context.DeadlineExceeded))
	}
	return nil
}

// awaitEvents waits until no more are being written.
func (f *fleet) awaitEvents(ctx context.Context) error {
	var count int64
	return wait.PollUntilContextCancel(ctx, 500*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		page, err := f.client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{Limit: 1})
		previous := count
		count = ptr.Deref(page.RemainingItemCount, 0)
		return count == previous, err
	})
}
