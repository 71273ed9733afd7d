package cluster

import (
	"context"
	"errors"
	"net"
	"strconv"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// probeTimeout leaves room for TCP to send a second time.
const probeTimeout = 1300 * time.Millisecond

// IsDead reports whether nothing at all answers at the port of a node's agent. If only the agent has
// stopped, its host's kernel refuses the connection. What cannot be told is not dead.
func IsDead(ctx context.Context, node *corev1.Node) bool {
	port := int(node.Status.DaemonEndpoints.KubeletEndpoint.Port)
	for _, address := range node.Status.Addresses {
		if address.Type != corev1.NodeInternalIP || port == 0 || net.ParseIP(address.Address) == nil {
			continue
		}
		conn, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "tcp", net.JoinHostPort(address.Address, strconv.Itoa(port)))
		if err == nil {
			_ = conn.Close()
		}
		failure, _ := errors.AsType[*net.OpError](err)
		return ctx.Err() == nil && failure != nil && (failure.Timeout() || errors.Is(err, syscall.EHOSTUNREACH))
	}
	return false
}
