package cluster

import (
	"slices"
	"strings"

	kubeletapis "k8s.io/kubelet/pkg/apis"
)

const (
	// NodeKeyAnnotation holds the fingerprint of the key that a Node belongs to.
	NodeKeyAnnotation = "wherry.dev/node-key"

	// TunnelLabel, set to "true", has all pod traffic to and from a Node go through the tunnel. Clouds' networks
	// look like one segment, but drop packets from addresses that they did not give out.
	TunnelLabel = "wherry.dev/tunnel"
)

// IsTrustedLabel reports whether only an administrator may set a label of a Node, so that scheduling can rely on it.
func IsTrustedLabel(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	reserved := slices.ContainsFunc([]string{"kubernetes.io", "k8s.io", "wherry.dev"}, func(zone string) bool {
		return strings.HasSuffix("."+domain, "."+zone)
	})
	return reserved && !kubeletapis.IsKubeletLabel(key)
}
