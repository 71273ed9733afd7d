package compose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	volumehelper "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/internal/cluster"
)

// A filling is a claim that has no contents yet, and the Docker volume, if any, that it gets them from.
type filling struct {
	*claim
	from string
}

// planFillings asks its questions before anything is changed.
func (r *run) planFillings(ctx context.Context) ([]filling, error) {
	var plan []filling
	for _, c := range r.stack.claims {
		var have corev1.PersistentVolumeClaim
		err := r.api.Get(ctx, client.ObjectKeyFromObject(c.object), &have)
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if have.DeletionTimestamp != nil {
			return nil, fmt.Errorf("%s is being deleted: see wherry why -n %s %[1]s", nameOf(c.object), have.Namespace)
		}
		if err == nil && have.Annotations[fillAnnotation] == "" {
			// The two may have gone their own ways since, or the copy was declined. This is only a hint, and may fail.
			if former, _ := formerVolume(ctx, r.project.Name, c); former != "" {
				r.say(sourceOf(c.object), "keeps the data in %s; the Docker volume %s is copied only into a new claim", nameOf(c.object), former)
			}
			continue
		}
		from, err := r.chooseSource(ctx, c)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", sourceOf(c.object), err)
		}
		// Anything but the same source again would be mixed with what is there.
		if begun := have.Annotations[fillAnnotation]; begun != "" && begun != cmp.Or(from, fromImage) {
			return nil, fmt.Errorf("filling %s from %s was cut short: choose the same again, or start afresh with kubectl -n %s delete %[1]s", nameOf(c.object), begun, have.Namespace)
		}
		plan = append(plan, filling{c, from})
	}
	return plan, nil
}

// fromImage is the value of fillAnnotation where no Docker volume is copied. None can have this name.
const fromImage = "the image"

func (r *run) chooseSource(ctx context.Context, c *claim) (string, error) {
	volume, err := formerVolume(ctx, r.project.Name, c)
	switch {
	case err != nil:
		return "", err
	case volume == "" && c.external:
		return "", fmt.Errorf("it is external, but there is neither the Docker volume %s nor %s", c.dockerName, nameOf(c.object))
	case volume == "":
		return "", nil
	}
	if wanted, err := r.ShouldCopy(ctx, volume); err != nil || !wanted {
		if err == nil {
			r.say(sourceOf(c.object), "starts without the data of the Docker volume %s", volume)
		}
		return "", err
	}
	users, err := docker(ctx, "ps", "--format={{.Names}}", "--filter=volume="+volume)
	if err == nil && users != "" {
		err = fmt.Errorf("a copy of %s would be torn while %s runs: stop it with docker compose stop", volume, strings.Join(strings.Fields(users), " and "))
	}
	return volume, err
}

// fill makes a claim on this node and gives it its contents. If it is cut short, the next run does it again.
func (r *run) fill(ctx context.Context, f filling) error {
	object := f.object.DeepCopy()
	object.Annotations[fillAnnotation], object.Annotations[volumehelper.AnnSelectedNode] = cmp.Or(f.from, fromImage), r.host.Node
	if err := r.api.Create(ctx, object); err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	folder, err := r.awaitFolder(ctx, object)
	if err != nil {
		return err
	}
	if f.from != "" {
		r.say(sourceOf(object), "copying the Docker volume %s, which stays as it is", f.from)
		err = copyVolume(ctx, f.from, folder, r.host.Images[f.users[0].service].ID)
	} else {
		// As under Docker, the first image that has something there fills it.
		for _, user := range f.users {
			if user.seeds && err == nil {
				err = seed(ctx, folder, r.host.Images[user.service].ID, user.target)
			}
		}
	}
	if err != nil {
		return err
	}
	return r.api.Patch(ctx, object, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"annotations":{%q:null}}}`, fillAnnotation)))
}

func (r *run) awaitFolder(ctx context.Context, claim *corev1.PersistentVolumeClaim) (string, error) {
	var volume corev1.PersistentVolume
	err := r.await(ctx, claim, func() (bool, error) {
		if err := r.api.Get(ctx, client.ObjectKeyFromObject(claim), claim); err != nil || claim.Spec.VolumeName == "" {
			return false, err
		}
		if err := r.api.Get(ctx, client.ObjectKey{Name: claim.Spec.VolumeName}, &volume); err != nil {
			return false, err
		}
		if volume.Spec.Local == nil || volume.Labels[cluster.VolumeNodeLabel] != cluster.VolumeNode(r.host.Node) {
			return false, errors.New("its volume is not a folder on this node, so it cannot be filled: delete the claim and create it yourself, under the same name")
		}
		return slices.Contains(volume.Finalizers, cluster.FolderFinalizer), nil
	})
	if err != nil {
		return "", err
	}
	return volume.Spec.Local.Path, nil
}
