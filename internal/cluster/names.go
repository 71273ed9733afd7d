package cluster

import (
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// NodeUserPrefix starts the user name of a node's agent; the node's name follows.
	NodeUserPrefix = "system:node:"

	// ControllersUser is the identity of the controllers, the scheduler among them.
	ControllersUser = "system:kube-controller-manager"

	// APIServerUser is the identity with which a server calls a node's agent.
	APIServerUser = "system:kube-apiserver"

	// RootCAConfigMap is the ConfigMap, present in every namespace, that holds the cluster's CA.
	RootCAConfigMap = "kube-root-ca.crt"

	// DNSService is the Service in kube-system that stands for cluster DNS. It has no endpoints.
	DNSService = "kube-dns"

	// AgentPort is where a node's agent serves logs, streams and metrics by default.
	AgentPort = 10250
)

// AgentServerName is the name in the serving certificate of a node's agent. It resolves nowhere, and
// no node name can turn it into a name of the API server.
func AgentServerName(node string) string { return node + ".agent.wherry.internal" }

// OverlayPort is the UDP port of the VXLAN tunnel between nodes that share no segment.
const OverlayPort = 8472

// CheckNodeName says why a name cannot be a node's. It must also do as the value of a label.
func CheckNodeName(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 || len(name) > validation.DNS1123LabelMaxLength {
		return fmt.Errorf("%q cannot name a node: choose up to 63 lower-case letters, digits, hyphens and dots with --node-name", name)
	}
	return nil
}
