package cluster

import (
	"time"

	corev1 "k8s.io/api/core/v1"
)

// BuilderLabel says whether the images that were built on a node travel to the others.
const BuilderLabel = "wherry.dev/builder"

// IsBuilder reports whether a node's images travel. Those of a server do unless its label says otherwise.
// No node can set either label on itself.
func IsBuilder(node *corev1.Node) bool {
	if value, set := node.Labels[BuilderLabel]; set {
		return value == "true"
	}
	_, server := node.Labels[ServerLabel]
	return server
}

// ImageSubresource is how a node gets a built image for one of its pods, from the server, which asks the builders.
// Under it, NAME is a BuiltImage in JSON, and NAME@DIGEST the image's archive. A builder's agent has the same
// two under BuiltImagesPath.
const (
	ImageSubresource = "image"
	BuiltImagesPath  = "/builtImages/"
)

// A BuiltImage is what a name stands for on a builder.
type BuiltImage struct {
	Node string `json:"node"`
	// Digest is the hash of the image's configuration, or of a manifest that leads to it. That covers all its content.
	Digest       string    `json:"digest"`
	Architecture string    `json:"architecture"`
	Tagged       time.Time `json:"tagged"`
	// Unsure says that another builder, which may have a later build, did not answer.
	Unsure bool `json:"unsure,omitempty"`
}
