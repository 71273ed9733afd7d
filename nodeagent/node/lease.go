package node

import (
	"context"
	"math/rand/v2"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
)

// heartbeatRetry lets several tries fit into what is left of the Lease.
const heartbeatRetry = 400 * time.Millisecond

// A Heartbeat renews a node's Lease with one server.
type Heartbeat struct {
	Client coordinationclient.LeaseInterface
	// Node returns the Node, which owns the Lease.
	Node func() *corev1.Node

	lease *coordinationv1.Lease
}

// Run beats until the context ends.
func (h *Heartbeat) Run(ctx context.Context) {
	for steady, failing := false, false; ; {
		began := time.Now()
		err := h.beat(ctx)
		if apierrors.IsConflict(err) { // A server has noted that it hears the node, or that it does not.
			err = h.beat(ctx)
		}
		if err != nil && !failing && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot renew the node's Lease; retrying")
		}
		failing = err != nil
		pause := pauseAfter(time.Since(began), failing, steady)
		steady = !failing
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// pauseAfter returns the wait after a beat that took some time. It is steady if the one before it succeeded.
func pauseAfter(took time.Duration, failed, steady bool) time.Duration {
	switch {
	case failed:
		return wait.Jitter(heartbeatRetry, 0.5)
	case !steady:
		// Nodes that start together, or get their server back together, would otherwise beat together for good.
		return rand.N(cluster.HeartbeatInterval) - took
	}
	return cluster.HeartbeatInterval - took
}

// beat has a short deadline, since a dead connection would otherwise go unnoticed for longer than the Lease lasts.
func (h *Heartbeat) beat(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.HeartbeatInterval)
	defer cancel()
	node, lease := h.Node(), h.lease
	if h.lease = nil; lease == nil {
		lease, err = h.Client.Get(ctx, node.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			lease = &coordinationv1.Lease{Name: node.Name}
		} else if err != nil {
			return err
		}
	}
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = new(node.Name), new(int32(cluster.HeartbeatTimeout/time.Second))
	lease.Spec.RenewTime = new(metav1.NowMicro())
	if lease.ResourceVersion == "" {
		lease, err = h.Client.Create(ctx, lease, metav1.CreateOptions{})
	} else {
		lease, err = h.Client.Update(ctx, lease, metav1.UpdateOptions{})
	}
	if err == nil {
		h.lease = lease
	}
	return err
}
