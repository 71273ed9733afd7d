package network

import (
	"context"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"

	"wherry.dev/wherry/nodeagent/network/peers"
)

// watchNodes asks for a check of the host when a node's place in the network changes.
func (n *Network) watchNodes() error {
	place := func(obj any) peers.Peer { return peers.Of(obj.(*corev1.Node), n.opts.Cluster.PodCIDR) }
	_, err := n.opts.Nodes.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { n.moved.Raise() },
		DeleteFunc: func(any) { n.moved.Raise() },
		UpdateFunc: func(old, now any) {
			if place(old) != place(now) || zoneOf(old.(*corev1.Node)) != zoneOf(now.(*corev1.Node)) {
				n.moved.Raise()
			}
		},
	})
	return err
}

func zoneOf(node *corev1.Node) string { return node.Labels[corev1.LabelTopologyZone] }

// connectNodes routes to the other nodes, and has the proxy's next pass let them in.
func (n *Network) connectNodes(ctx context.Context, uplink netlink.LinkAttrs) error {
	nodes, err := n.opts.Nodes.Lister().List(labels.Everything())
	self := peers.Peer{Addr: n.opts.NodeIP}
	var others []peers.Peer
	var addrs []netip.Addr
	for _, node := range nodes {
		switch peer := peers.Of(node, n.opts.Cluster.PodCIDR); {
		case node.Name == n.opts.NodeName:
			n.proxy.SetZone(ctx, zoneOf(node))
			self.PodCIDR, self.Tunnel = peer.PodCIDR, peer.Tunnel
		case peer.Addr.IsValid() && peer.Addr != self.Addr:
			others, addrs = append(others, peer), append(addrs, peer.Addr)
		}
	}
	n.proxy.SetNodes(addrs)
	if !self.PodCIDR.IsValid() {
		return err
	}
	return errors.Join(err, peers.Route(self, uplink, others))
}
