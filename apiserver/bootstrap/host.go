package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

// A Host is the node that a server runs on.
type Host struct {
	Node string
	// FormerNode, if it differs, is the name under which the store knows this host: it has been renamed, or
	// restored from that node's backup.
	FormerNode string
	// Volumes is the folder with its built-in volumes.
	Volumes string
}

// Settle gives the host a Node that is marked as a server's, with all that was its own under another name or in
// another folder. Each step can be repeated.
func (h Host) Settle(ctx context.Context, r *registry.Registry) error {
	node := &corev1.Node{Name: h.Node}
	former, err := registry.Get[*corev1.Node](ctx, r, "", cmp.Or(h.FormerNode, h.Node))
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	moved := err == nil && former.Name != h.Node
	if moved {
		// The agent corrects the labels that describe the host.
		node.Labels, node.Spec = maps.Clone(former.Labels), former.Spec
		node.Spec.ProviderID = ""
	}
	mark := func(node *corev1.Node) { metav1.SetMetaDataLabel(&node.ObjectMeta, cluster.ServerLabel, "") }
	mark(node)
	if err := ensure(node, mark)(ctx, r); err != nil {
		return err
	}
	if moved {
		if err = h.takePods(ctx, r); err == nil {
			err = registry.Delete[*corev1.Node](ctx, r, "", former.Name)
		}
		if err != nil {
			return fmt.Errorf("taking the place of node %s: %w", former.Name, err)
		}
	}
	return h.takeVolumes(ctx, r)
}

// takePods keeps the former node's pods, which would be deleted with it. Those without an owner could not come back.
func (h Host) takePods(ctx context.Context, r *registry.Registry) error {
	pods, err := registry.List[*corev1.Pod](ctx, r, "")
	for _, pod := range pods {
		if pod.Spec.NodeName != h.FormerNode {
			continue
		}
		err = errors.Join(err, registry.Rewrite(ctx, r, pod.Namespace, pod.Name, func(pod *corev1.Pod) { pod.Spec.NodeName = h.Node }))
	}
	return err
}

// takeVolumes points each volume whose data is here at this host, unless it is another living node's. One whose
// data is not here is left as it is, so that no pod starts on an empty folder.
func (h Host) takeVolumes(ctx context.Context, r *registry.Registry) error {
	folders, err := os.ReadDir(h.Volumes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// The agent knows its folder by the real path.
	root, err := filepath.EvalSymlinks(filepath.Dir(h.Volumes))
	if err != nil {
		return err
	}
	for _, folder := range folders {
		path := filepath.Join(root, filepath.Base(h.Volumes), folder.Name())
		if err := h.takeVolume(ctx, r, folder.Name(), path); err != nil && !apierrors.IsNotFound(err) {
			return fmt.Errorf("pointing volume %s at this host: %w", folder.Name(), err)
		}
	}
	return nil
}

func (h Host) takeVolume(ctx context.Context, r *registry.Registry, name, path string) error {
	volume, err := registry.Get[*corev1.PersistentVolume](ctx, r, "", name)
	if err != nil {
		return err
	}
	owner := volume.Labels[cluster.VolumeNodeLabel]
	if owner == "" || volume.Spec.Local == nil || (owner == h.Node && volume.Spec.Local.Path == path) {
		return nil
	}
	if _, err := registry.Get[*corev1.Node](ctx, r, "", owner); owner != h.Node && !apierrors.IsNotFound(err) {
		return err
	}
	return registry.Rewrite(ctx, r, "", name, func(volume *corev1.PersistentVolume) {
		volume.Labels[cluster.VolumeNodeLabel] = h.Node
		volume.Spec.Local.Path, volume.Spec.NodeAffinity = path, cluster.VolumeAffinity(h.Node)
	})
}
