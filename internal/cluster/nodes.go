package cluster

import (
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/authentication/user"
	kubeletapis "k8s.io/kubelet/pkg/apis"
)

const (
	// NodeKeyAnnotation holds the fingerprint of the key that a Node belongs to.
	NodeKeyAnnotation = "wherry.dev/node-key"

	// TunnelLabel, set to "true", has all pod traffic to and from a Node go through the tunnel. Clouds' networks
	// look like one segment, but drop packets from addresses that they did not give out.
	TunnelLabel = "wherry.dev/tunnel"
)

// NodeOf returns the node that a user is the agent of.
func NodeOf(u user.Info) (string, bool) {
	name, ok := strings.CutPrefix(u.GetName(), NodeUserPrefix)
	return name, ok && name != "" && slices.Contains(u.GetGroups(), user.NodesGroup)
}

// IsTrustedLabel reports whether only an administrator may set a label of a Node, so that scheduling can rely on it.
func IsTrustedLabel(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	reserved := slices.ContainsFunc([]string{"kubernetes.io", "k8s.io", "wherry.dev"}, func(zone string) bool {
		return strings.HasSuffix("."+domain, "."+zone)
	})
	return reserved && !kubeletapis.IsKubeletLabel(key)
}
