package cluster

import (
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// TermEndedCause marks the refusal of a write from a leader whose term has ended.
const TermEndedCause metav1.CauseType = "TermEnded"

const (
	// ServerLabel is on the Node of each server.
	ServerLabel = "node-role.kubernetes.io/control-plane"

	// APIService is the Service, in the namespace default, whose endpoints are the servers. Every server's
	// certificate has this name.
	APIService = "kubernetes"

	// PeerPort is where servers reach each other's stores by default.
	PeerPort = 2380
)

// A Server is one of those that serve the API.
type Server struct {
	ID  string
	API netip.AddrPort
	Up  bool
}
