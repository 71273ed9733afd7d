// Package simnode stands in for the agents of nodes that do not exist, for tests and benchmarks.
package simnode

import (
	"context"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/internal/readahead"
)

// A Node uses the API as an agent does: it watches its pods, says that they run, and sends heartbeats.
type Node struct {
	// Beat is the time between heartbeats.
	Beat time.Duration

	name   string
	client kubernetes.Interface
	hostIP netip.Addr
	// lease is as the last heartbeat left it, or nil if that failed.
	lease *coordinationv1.Lease
	// lastIP is the address that was last given to a pod. Only the informer's handler touches it.
	podRange netip.Prefix
	lastIP   netip.Addr
}

// offset returns the address n after addr.
func offset(addr netip.Addr, n int) netip.Addr {
	bytes := addr.As4()
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, binary.BigEndian.Uint32(bytes[:])+uint32(n))))
}

// Register makes a Node with the identity in config. Its number gives it an address, and a part of the range for pods.
func Register(ctx context.Context, config *rest.Config, name string, index int, pods netip.Prefix) (*Node, error) {
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	config.Wrap(readahead.Wrap)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	first := offset(pods.Addr(), index<<(32-cluster.NodeCIDRBits))
	n := &Node{
		Beat: cluster.HeartbeatInterval, name: name, client: client, podRange: netip.PrefixFrom(first, cluster.NodeCIDRBits), lastIP: first,
		hostIP: offset(netip.MustParseAddr("198.18.0.1"), index),
	}
	_, err = client.CoreV1().Nodes().Create(ctx, &corev1.Node{
		Name: name, Labels: map[string]string{corev1.LabelHostname: name, corev1.LabelOSStable: "linux"},
		Annotations: map[string]string{cluster.VolumesDirAnnotation: "/simulated"},
		Status: corev1.NodeStatus{
			Capacity: corev1.ResourceList{
				corev1.ResourceCPU: resource.MustParse("16"), corev1.ResourceMemory: resource.MustParse("64Gi"),
				corev1.ResourceEphemeralStorage: resource.MustParse("100Gi"), corev1.ResourcePods: resource.MustParse("110"),
			},
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: n.hostIP.String()}},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "Simulated", LastTransitionTime: metav1.Now()}},
		},
	}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return n, nil
	}
	return n, err
}

// Run works until ctx ends.
func (n *Node) Run(ctx context.Context) {
	var heartbeats sync.WaitGroup
	defer heartbeats.Wait()
	heartbeats.Go(func() {
		wait.JitterUntilWithContext(ctx, func(ctx context.Context) { n.report(ctx, n.renewLease(ctx)) }, n.Beat, 0.1, true)
	})
	handle := func(obj any) { n.report(ctx, n.syncPod(ctx, obj.(*corev1.Pod))) }
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(n.client.CoreV1().RESTClient(), "pods", "", fields.OneTermEqualSelector("spec.nodeName", n.name)),
		ObjectType:    &corev1.Pod{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: handle, UpdateFunc: func(_, obj any) { handle(obj) }},
	})
	informer.RunWithContext(ctx)
}

// report ignores the errors that mean a newer event is on its way.
func (n *Node) report(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		klog.FromContext(ctx).Error(err, "A simulated node cannot write", "node", n.name)
	}
}

func (n *Node) renewLease(ctx context.Context) (err error) {
	leases, lease := n.client.CoordinationV1().Leases(corev1.NamespaceNodeLease), n.lease
	if n.lease = nil; lease == nil {
		lease, err = leases.Get(ctx, n.name, metav1.GetOptions{})
	}
	spec := coordinationv1.LeaseSpec{HolderIdentity: &n.name, LeaseDurationSeconds: new(int32(cluster.HeartbeatTimeout / time.Second)), RenewTime: new(metav1.NowMicro())}
	if apierrors.IsNotFound(err) {
		lease, err = leases.Create(ctx, &coordinationv1.Lease{Name: n.name, Spec: spec}, metav1.CreateOptions{})
	} else if err == nil {
		lease.Spec = spec
		lease, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
	}
	if err == nil {
		n.lease = lease
	}
	return err
}

// syncPod starts a pod once. Afterwards its status is the test's to change.
func (n *Node) syncPod(ctx context.Context, pod *corev1.Pod) error {
	pods := n.client.CoreV1().Pods(pod.Namespace)
	pod = pod.DeepCopy()
	ended := podinfo.Ended(pod)
	switch {
	case pod.DeletionTimestamp != nil && ended:
		return pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID}})
	case pod.DeletionTimestamp != nil:
		pod.Status.Phase = corev1.PodFailed
		setConditions(pod, corev1.ConditionFalse, corev1.ContainersReady, corev1.PodReady)
	case pod.Status.Phase == corev1.PodPending:
		n.start(pod)
	default:
		return nil
	}
	_, err := pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	return err
}

func (n *Node) start(pod *corev1.Pod) {
	if n.lastIP = n.lastIP.Next(); !n.podRange.Contains(n.lastIP) {
		n.lastIP = n.podRange.Addr().Next()
	}
	status, now := &pod.Status, metav1.Now()
	status.Phase, status.StartTime, status.HostIP, status.PodIP = corev1.PodRunning, &now, n.hostIP.String(), n.lastIP.String()
	ready := corev1.ConditionTrue
	status.ContainerStatuses = nil
	for _, c := range pod.Spec.Containers {
		unready := strings.Contains(c.Image, "unready")
		if unready {
			ready = corev1.ConditionFalse
		}
		status.ContainerStatuses = append(status.ContainerStatuses, corev1.ContainerStatus{
			Name: c.Name, Image: c.Image, Ready: !unready, Started: new(true), State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: now}},
		})
	}
	setConditions(pod, corev1.ConditionTrue, corev1.PodInitialized)
	setConditions(pod, ready, corev1.ContainersReady, corev1.PodReady)
}

func setConditions(pod *corev1.Pod, status corev1.ConditionStatus, types ...corev1.PodConditionType) {
	conditions := slices.DeleteFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return slices.Contains(types, c.Type) })
	for _, kind := range types {
		conditions = append(conditions, corev1.PodCondition{Type: kind, Status: status, LastTransitionTime: metav1.Now()})
	}
	pod.Status.Conditions = conditions
}
