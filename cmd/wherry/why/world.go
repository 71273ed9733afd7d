package why

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/cmd/wherry/terminal"
)

const (
	logLines     = 5
	logLineBytes = 400
	logTimeout   = 5 * time.Second
)

// A Client asks one cluster. It changes nothing there.
type Client struct {
	reader  client.Client
	typed   kubernetes.Interface
	aliases meta.RESTMapper
}

// New sends no request yet.
func New(config *rest.Config) (*Client, error) {
	typed, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	discovery := memory.NewMemCacheClient(typed.Discovery())
	mapper := restmapper.NewDeferredDiscoveryRESTMapper(discovery)
	reader, err := client.New(config, client.Options{Mapper: mapper})
	return &Client{reader, typed, restmapper.NewShortcutExpander(mapper, discovery, nil)}, err
}

func (c *Client) get(ctx context.Context, namespace, kind, name string) (object, error) {
	gvk, err := c.aliases.KindFor(schema.ParseGroupResource(strings.ToLower(kind)).WithVersion(""))
	if meta.IsNoMatchError(err) {
		return nil, fmt.Errorf("the cluster has no kind %q: kubectl api-resources lists them", kind)
	} else if err != nil {
		return nil, err
	}
	obj := &unstructured.Unstructured{}
	obj.SetGroupVersionKind(gvk)
	if err = c.reader.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, obj); apierrors.IsNotFound(err) {
		if namespaced, _ := c.reader.IsObjectNamespaced(obj); namespaced {
			err = fmt.Errorf("%w in the namespace %s: name another with -n", err, namespace)
		}
	}
	return obj, err
}

// A world is what the API showed at one moment.
type world struct {
	now time.Time
	// objects are in the order in which a cause is best told: nodes, then workloads, then what leads to them.
	objects []object
	named   map[key]object
	owned   map[types.UID][]object
	events  map[types.UID][]*corev1.Event
	// hidden holds the kinds that the caller may not list, of which nothing can be called missing.
	hidden map[string]bool
	unread []string

	visiting map[types.UID]bool
}

type key struct{ kind, namespace, name string }

func newWorld(now time.Time) *world {
	return &world{
		now: now, named: map[key]object{}, owned: map[types.UID][]object{}, events: map[types.UID][]*corev1.Event{},
		hidden: map[string]bool{}, visiting: map[types.UID]bool{},
	}
}

func (w *world) add(gvk schema.GroupVersionKind, obj object) {
	if event, ok := obj.(*corev1.Event); ok {
		w.events[event.InvolvedObject.UID] = append(w.events[event.InvolvedObject.UID], event)
		return
	}
	obj.GetObjectKind().SetGroupVersionKind(gvk)
	w.objects = append(w.objects, obj)
	w.named[key{gvk.Kind, obj.GetNamespace(), obj.GetName()}] = obj
	for _, owner := range obj.GetOwnerReferences() {
		w.owned[owner.UID] = append(w.owned[owner.UID], obj)
	}
}

// lacks reports whether an object is known not to exist.
func (w *world) lacks(kind, namespace, name string) bool {
	return !w.hidden[kind] && w.named[key{kind, namespace, name}] == nil
}

// only returns the objects of one type that meet a condition.
func only[T object](objects []object, wanted func(T) bool) []T {
	var typed []T
	for _, obj := range objects {
		if t, ok := obj.(T); ok && wanted(t) {
			typed = append(typed, t)
		}
	}
	return typed
}

func (c *Client) observe(ctx context.Context, namespace string) (*world, error) {
	// Only the names of these matter, so their contents are never fetched.
	names := func(kind string) client.ObjectList {
		return &metav1.PartialObjectMetadataList{APIVersion: "v1", Kind: kind + "List"}
	}
	lists := []client.ObjectList{
		&corev1.NodeList{}, &appsv1.DeploymentList{}, &appsv1.StatefulSetList{}, &appsv1.DaemonSetList{}, &batchv1.CronJobList{},
		&batchv1.JobList{}, &appsv1.ReplicaSetList{}, &corev1.ReplicationControllerList{}, &corev1.PodList{},
		&corev1.PersistentVolumeClaimList{}, &corev1.ServiceList{}, &networkingv1.IngressList{}, &networkingv1.NetworkPolicyList{},
		&discoveryv1.EndpointSliceList{}, &corev1.EventList{}, names("Secret"), names("ConfigMap"),
	}
	if namespace == "" {
		lists = append(lists, &corev1.NamespaceList{})
	}
	kinds, errs := make([]schema.GroupVersionKind, len(lists)), make([]error, len(lists))
	var reading errgroup.Group
	for i, list := range lists {
		reading.Go(func() (err error) {
			if kinds[i], err = c.reader.GroupVersionKindFor(list); err != nil {
				return err
			}
			if errs[i] = c.reader.List(ctx, list, client.InNamespace(namespace)); apierrors.IsForbidden(errs[i]) {
				return nil
			}
			return errs[i]
		})
	}
	if err := reading.Wait(); err != nil {
		return nil, err
	}
	w := newWorld(time.Now())
	var hidden []string
	for i, list := range lists {
		gvk := kinds[i].GroupVersion().WithKind(strings.TrimSuffix(kinds[i].Kind, "List"))
		if errs[i] != nil {
			if gvk.Kind == "Pod" {
				return nil, errs[i]
			}
			w.hidden[gvk.Kind], hidden = true, append(hidden, gvk.Kind)
		}
		if err := meta.EachListItem(list, func(item runtime.Object) error { w.add(gvk, item.(object)); return nil }); err != nil {
			return nil, err
		}
	}
	if len(hidden) > 0 {
		w.unread = []string{"You may not list these kinds, so a cause among them would be missed: " + strings.Join(hidden, ", ") + "."}
	}
	return w, nil
}

// lastLines returns nothing if the log cannot be read: the finding stands without it.
func (c *Client) lastLines(ctx context.Context, namespace string, from logSource) (lines []string) {
	if from.pod == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, logTimeout)
	defer cancel()
	text, err := c.typed.CoreV1().Pods(namespace).GetLogs(from.pod, &corev1.PodLogOptions{
		Container: from.container, Previous: from.previous, TailLines: new(int64(logLines)), LimitBytes: new(int64(1 << 20)),
	}).DoRaw(ctx)
	if err != nil {
		return nil
	}
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimRight(line, "\r\n"); len(line) > logLineBytes {
			line = strings.ToValidUTF8(line[:logLineBytes], "") + "..."
		}
		lines = append(lines, terminal.Escape(strings.ReplaceAll(line, "\t", "    ")))
	}
	return lines
}
