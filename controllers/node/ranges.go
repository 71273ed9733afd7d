// Package node looks after Nodes: it gives each a range of pod addresses, notices those that fall silent,
// turns their conditions into taints, and evicts the pods that do not tolerate a taint.
package node

import (
	"context"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/internal/cluster"
)

// AddRanges adds the controller that hands out pod ranges.
func AddRanges(m *control.Manager, podCIDR netip.Prefix) {
	nodes, events := m.Cache[*corev1.Node](), m.Recorder("node-controller")
	c := control.New(m, "node-ranges", 1, func(ctx context.Context, name string) (time.Duration, error) {
		node := nodes.Get("", name)
		if node == nil || node.Spec.PodCIDR != "" || node.DeletionTimestamp != nil {
			return 0, nil
		}
		free, ok := freeRange(podCIDR, nodes.All())
		if !ok {
			events.Eventf(node, corev1.EventTypeWarning, "CIDRNotAvailable", "Every range of %s is taken: delete a Node that is no longer used", podCIDR)
			return 0, nil
		}
		return 0, m.Change(ctx, node, func(node *corev1.Node) {
			node.Spec.PodCIDR, node.Spec.PodCIDRs = free.String(), []string{free.String()}
		})
	})
	nodes.OnChange(func(_, now *corev1.Node) {
		needy := []*corev1.Node{now}
		if now == nil {
			needy = nodes.All()
		}
		for _, node := range needy {
			if node.Spec.PodCIDR == "" {
				c.Enqueue(node.Name)
			}
		}
	})
}

// freeRange returns the lowest range that no Node has. One that is terminating still has its own.
func freeRange(within netip.Prefix, nodes []*corev1.Node) (netip.Prefix, bool) {
	var taken []netip.Prefix
	for _, node := range nodes {
		if prefix, err := netip.ParsePrefix(node.Spec.PodCIDR); err == nil {
			taken = append(taken, prefix)
		}
	}
	if !within.Addr().Is4() || within.Bits() > cluster.NodeCIDRBits {
		return netip.Prefix{}, false
	}
	base := within.Masked().Addr().As4()
	for i := range uint32(1) << (cluster.NodeCIDRBits - within.Bits()) {
		var addr [4]byte
		binary.BigEndian.PutUint32(addr[:], binary.BigEndian.Uint32(base[:])+i<<(32-cluster.NodeCIDRBits))
		if candidate := netip.PrefixFrom(netip.AddrFrom4(addr), cluster.NodeCIDRBits); !slices.ContainsFunc(taken, candidate.Overlaps) {
			return candidate, true
		}
	}
	return netip.Prefix{}, false
}
