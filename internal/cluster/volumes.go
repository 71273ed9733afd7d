package cluster

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// The built-in volumes are folders on a node. A controller creates the PersistentVolume; the node's agent
// makes the folder and adds a finalizer, which it removes again once it has set a deleted folder aside.
const (
	// LocalProvisioner is the provisioner that a StorageClass names to get such volumes.
	LocalProvisioner = "wherry.dev/local"

	// VolumesDirAnnotation is where a Node says that it keeps them.
	VolumesDirAnnotation = "wherry.dev/volumes-dir"

	// VolumeNodeLabel says whose a PersistentVolume is. Its value comes from VolumeNode.
	VolumeNodeLabel = "wherry.dev/node"

	// FolderFinalizer is on a PersistentVolume whose folder has been made.
	FolderFinalizer = "wherry.dev/folder"

	// KeepDeletedAnnotation holds, as a Go duration, how long a PersistentVolume's data outlives it.
	KeepDeletedAnnotation = "wherry.dev/keep-deleted-for"

	// DefaultKeepDeleted applies when the annotation is absent.
	DefaultKeepDeleted = 7 * 24 * time.Hour

	// VolumeProtection is Kubernetes' finalizer on a PersistentVolume that may still be bound.
	VolumeProtection = "kubernetes.io/pv-protection"
)

// VolumeAffinity ties a volume to the node with a host name label.
func VolumeAffinity(hostname string) *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{hostname}}},
	}}}}
}

// VolumeNode returns a node's name as the value of a label, which is shorter than a name may be.
func VolumeNode(name string) string {
	const longest = 63
	if len(name) <= longest {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return name[:longest-33] + "_" + hex.EncodeToString(sum[:16]) // No node's name has an underscore.
}
