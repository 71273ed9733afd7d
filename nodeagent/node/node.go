// Package node keeps the agent's own Node object and its Lease.
package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	coreinformers "k8s.io/client-go/informers/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/wake"
)

const (
	apiTimeout = 5 * time.Second
	firstRetry = 50 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// Config is what a Keeper works with.
type Config struct {
	Host   Host
	Client corev1client.NodeInterface
	// The caller starts Informer, after New.
	Informer coreinformers.NodeInformer
	// PodCIDR is told the node's range of pod addresses, once it has one.
	PodCIDR func(netip.Prefix)
}

// A Keeper registers a node and writes its status whenever that differs from the truth.
type Keeper struct {
	Config
	wakeUp            wake.Signal
	current           atomic.Pointer[corev1.Node]
	registered, ready chan struct{}
	labelled          bool

	mu     sync.Mutex
	health health
}

// health is what the agent's parts say of the node.
type health struct {
	// problems holds why the node is not Ready, by the part that says so.
	problems                                  map[string]string
	memoryPressure, diskPressure, pidPressure bool
	// images is nil until they are known.
	images      []corev1.ContainerImage
	annotations map[string]string
}

// New returns a Keeper, which does nothing until it is run.
func New(config Config) (*Keeper, error) {
	k := &Keeper{Config: config, wakeUp: wake.New(), registered: make(chan struct{}), ready: make(chan struct{})}
	k.health.problems, k.health.annotations = map[string]string{}, map[string]string{}
	_, err := config.Informer.Informer().AddEventHandler(wake.OnChangeOf(config.Host.Name, k.wakeUp.Raise))
	return k, err
}

// Registered is closed once the Node exists.
func (k *Keeper) Registered() <-chan struct{} { return k.registered }

// Ready is closed once the API has shown the node as Ready.
func (k *Keeper) Ready() <-chan struct{} { return k.ready }

// Current returns the Node as last seen, which must not be changed. It is nil until the node is registered.
func (k *Keeper) Current() *corev1.Node { return k.current.Load() }

// Fetch asks the server for the Node, and falls back on Current.
func (k *Keeper) Fetch(ctx context.Context) *corev1.Node {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if node, err := k.Client.Get(ctx, k.Host.Name, metav1.GetOptions{}); err == nil {
		return node
	}
	return k.Current()
}

// SetProblem records why a part of the agent cannot run pods, or with nil that it can.
func (k *Keeper) SetProblem(part string, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if delete(k.health.problems, part); err != nil {
		k.health.problems[part] = err.Error()
	}
	k.wakeUp.Raise()
}

// SetPressure records what the node is short of.
func (k *Keeper) SetPressure(memory, disk, pids bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.health.memoryPressure != memory || k.health.diskPressure != disk || k.health.pidPressure != pids {
		k.health.memoryPressure, k.health.diskPressure, k.health.pidPressure = memory, disk, pids
		k.wakeUp.Raise()
	}
}

// SetImages records the images that the host has.
func (k *Keeper) SetImages(images []corev1.ContainerImage) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.health.images = images
	k.wakeUp.Raise()
}

// Annotate keeps an annotation on the Node, or with an empty value keeps it off.
func (k *Keeper) Annotate(key, value string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if old, known := k.health.annotations[key]; !known || old != value {
		k.health.annotations[key] = value
		k.wakeUp.Raise()
	}
}

// Run keeps the Node until the context ends.
func (k *Keeper) Run(ctx context.Context) {
	markRegistered, markReady := sync.OnceFunc(func() { close(k.registered) }), sync.OnceFunc(func() { close(k.ready) })
	var delay time.Duration
	for {
		var retry <-chan time.Time
		if err := k.sync(ctx); err != nil {
			if delay == 0 && ctx.Err() == nil && !apierrors.IsConflict(err) {
				klog.FromContext(ctx).Error(err, "Cannot report the node's status; retrying")
			}
			delay = min(max(2*delay, firstRetry), lastRetry)
			retry = time.After(wait.Jitter(delay, 0.5))
		} else {
			delay = 0
			markRegistered()
			node := k.Current()
			if prefix, err := netip.ParsePrefix(node.Spec.PodCIDR); err == nil {
				k.PodCIDR(prefix)
			}
			if cluster.IsReady(node) {
				markReady()
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-k.wakeUp:
		case <-retry:
		}
	}
}

func (k *Keeper) sync(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	k.mu.Lock()
	h := k.health
	h.problems, h.annotations = maps.Clone(h.problems), maps.Clone(h.annotations)
	k.mu.Unlock()

	node, err := k.newest(ctx)
	if apierrors.IsNotFound(err) && k.Current() != nil {
		// An administrator removed the node, and it would be no use if that undid itself.
		return errors.New("the Node was deleted: restart Wherry on this host to register it again")
	} else if apierrors.IsNotFound(err) {
		node = &corev1.Node{Name: k.Host.Name, Labels: k.Host.labels(), Annotations: k.Host.Annotations}
		node.Status = k.Host.status(node.Status, h, time.Now())
		node, err = k.Client.Create(ctx, node, metav1.CreateOptions{})
	}
	if err != nil {
		return fmt.Errorf("registering node %s: %w", k.Host.Name, err)
	}

	// Labels are set once per start. After that they are the administrator's.
	next := node.DeepCopy()
	if !k.labelled {
		for key, value := range k.Host.labels() {
			metav1.SetMetaDataLabel(&next.ObjectMeta, key, value)
		}
		for key, value := range k.Host.Annotations {
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, value)
		}
	}
	for key, value := range h.annotations {
		if delete(next.Annotations, key); value != "" {
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, value)
		}
	}
	if !maps.Equal(next.Labels, node.Labels) || !maps.Equal(next.Annotations, node.Annotations) {
		if node, err = k.Client.Update(ctx, next, metav1.UpdateOptions{}); err != nil {
			return fmt.Errorf("labelling the node: %w", err)
		}
	}
	k.labelled = true
	if status := k.Host.status(node.Status, h, time.Now()); !equality.Semantic.DeepEqual(status, node.Status) {
		next := node.DeepCopy()
		next.Status = status
		if node, err = k.Client.UpdateStatus(ctx, next, metav1.UpdateOptions{}); err != nil {
			return fmt.Errorf("updating the node's status: %w", err)
		}
	}
	k.current.Store(node)
	return nil
}

// newest returns the later of the cached Node and the Keeper's own last write. With no cached one it asks the server.
func (k *Keeper) newest(ctx context.Context) (*corev1.Node, error) {
	cached, err := k.Informer.Lister().Get(k.Host.Name)
	if err != nil {
		return k.Client.Get(ctx, k.Host.Name, metav1.GetOptions{})
	}
	if own := k.Current(); own != nil {
		if order, err := resourceversion.CompareResourceVersion(own.ResourceVersion, cached.ResourceVersion); err == nil && order > 0 {
			return own, nil
		}
	}
	return cached, nil
}
