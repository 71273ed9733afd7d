package compose

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/internal/cluster"
)

// checkFormerContainers keeps a pod from writing to a folder beside the container that it replaces. The lock file of
// a database does not stop that, since it names a process in another namespace.
func (r *run) checkFormerContainers(ctx context.Context) error {
	for _, w := range r.stack.workloads {
		i := slices.IndexFunc(w.service.Volumes, func(v types.ServiceVolumeConfig) bool {
			return !v.ReadOnly && (v.Type == types.VolumeTypeBind || r.project.Volumes[v.Source].DriverOpts["o"] == "bind")
		})
		if i < 0 {
			continue
		}
		names, err := formerContainers(ctx, r.project.Name, w.service.Name)
		if err != nil {
			return err
		}
		if len(names) > 0 {
			return fmt.Errorf("%s: its container %s still runs, and both would write to %s: stop it with docker compose stop", w.service.Name, names[0], w.service.Volumes[i].Source)
		}
	}
	return nil
}

// checkClaims makes sure that no service loses sight of its data in silence.
func (r *run) checkClaims(ctx context.Context) error {
	claims, err := r.storedClaims(ctx)
	if err != nil {
		return err
	}
	for _, have := range claims {
		var volume corev1.PersistentVolume
		if have.Spec.VolumeName != "" {
			if err := r.api.Get(ctx, client.ObjectKey{Name: have.Spec.VolumeName}, &volume); client.IgnoreNotFound(err) != nil && !apierrors.IsForbidden(err) {
				return err
			}
		}
		if err := r.checkClaim(&have, volume.Labels[cluster.VolumeNodeLabel]); err != nil {
			return fmt.Errorf("%s: %w", sourceOf(&have), err)
		}
	}
	return nil
}

// checkClaim takes the node of the claim's folder, as its volume's label has it, or nothing if that is unknown.
func (r *run) checkClaim(have *corev1.PersistentVolumeClaim, home string) error {
	used := r.stack.claim(have.Name) != nil
	// A machine that is no node does not see an image's own volumes, and would take them from their services.
	unseen := r.host.Node == "" && slices.ContainsFunc(r.stack.workloads, func(w *workload) bool {
		return strings.HasPrefix(sourceOf(have), sourceOf(w.object)+".volumes.")
	})
	switch {
	case unseen || used && home != "" && home != cluster.VolumeNode(r.host.Node):
		return fmt.Errorf("its data is in %s, which is not on this machine: run the command on its node %s", nameOf(have), home)
	case !used:
		r.say(sourceOf(have), "no enabled service uses it now, and its data stays in %s", nameOf(have))
	}
	return nil
}

// markExternal follows a volume that has become external, or ceased to be, since down reads no file.
func (r *run) markExternal(ctx context.Context) error {
	claims, err := r.storedClaims(ctx)
	if err != nil {
		return err
	}
	for _, have := range claims {
		c := r.stack.claim(have.Name)
		if c == nil || c.external == (have.Annotations[externalAnnotation] != "") {
			continue
		}
		before := have.DeepCopy()
		delete(have.Annotations, externalAnnotation)
		have.Annotations = overlay(have.Annotations, c.object.Annotations)
		if err := r.api.Patch(ctx, &have, client.MergeFrom(before)); err != nil {
			return fmt.Errorf("%s: %w", sourceOf(&have), err)
		}
	}
	return nil
}

func (r *run) storedClaims(ctx context.Context) ([]corev1.PersistentVolumeClaim, error) {
	var list corev1.PersistentVolumeClaimList
	err := r.api.List(ctx, &list, client.InNamespace(r.Namespace), client.MatchingLabels{ProjectLabel: r.name})
	return list.Items, err
}
