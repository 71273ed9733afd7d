// Package network owns what a node does with packets: the pods' links and addresses, the Service
// proxy, NetworkPolicy and cluster DNS. The kernel carries the traffic and holds the state, so stopping the agent
// stops no connection, and the next agent adopts what it finds.
package network

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	discoveryinformers "k8s.io/client-go/informers/discovery/v1"
	networkinginformers "k8s.io/client-go/informers/networking/v1"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/internal/cluster"
)

// Options describe the node and its cluster.
type Options struct {
	NodeName string
	NodeIP   netip.Addr
	Cluster  cluster.Network

	// These cover the whole cluster. The caller starts them, after New.
	Nodes          coreinformers.NodeInformer
	Services       coreinformers.ServiceInformer
	EndpointSlices discoveryinformers.EndpointSliceInformer
	Policies       networkinginformers.NetworkPolicyInformer
	// OwnPods covers this node.
	OwnPods coreinformers.PodInformer

	// ProxyAddress, if set, is the only address of the host that takes node ports and load balancers' ports.
	ProxyAddress netip.Addr
	// Balanced, if set, is told the UIDs of the LoadBalancer Services that this node serves.
	Balanced func(services []string)

	// Events, if set, is told why a port of a Service is not served on this node.
	Events record.EventRecorder
}

// Pod is a pod with a network namespace of its own.
type Pod struct {
	UID types.UID
	// NetNS is the path of the sandbox's network namespace, such as /proc/PID/ns/net.
	NetNS     string
	HostPorts []HostPort
}

// HostPort leads a port of the host to a port of a pod.
type HostPort struct {
	Protocol corev1.Protocol
	// HostIP limits the port to one address. The zero value and 0.0.0.0 mean all of them.
	HostIP        netip.Addr
	HostPort      uint16
	ContainerPort uint16
}
