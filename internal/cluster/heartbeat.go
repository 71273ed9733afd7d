package cluster

import (
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
)

// An agent renews its Lease in kube-node-lease with an ordinary update. A server keeps an update that
// changes only spec.renewTime in memory: reads show it, but the resource version stays and watches are
// silent. What the server stores is the moment it begins or ceases to hear the node.
const (
	// HeartbeatInterval is how often an agent renews its Lease.
	HeartbeatInterval = 2500 * time.Millisecond

	// HeartbeatTimeout is the duration of a node's Lease.
	HeartbeatTimeout = 8 * time.Second

	// HeardByAnnotation lists, with commas, the servers that hear a node. Only servers write it. One that
	// takes itself off the list stores the time of the last renewal in spec.renewTime.
	HeardByAnnotation = "wherry.dev/heard-by"
)

// HeardBy returns the servers that hear the node which holds the lease. None means that it is silent.
func HeardBy(lease *coordinationv1.Lease) []string {
	return strings.FieldsFunc(lease.Annotations[HeardByAnnotation], func(r rune) bool { return r == ',' })
}
