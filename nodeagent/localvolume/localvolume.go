// Package localvolume is the node's side of the built-in StorageClass. It makes the folder of each volume, and
// when one is deleted under the Delete policy, sets the folder aside for some days before removing it.
//
// Only that sequence removes data. A folder whose volume merely vanishes, as after a restore, is left alone.
package localvolume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/wake"
)

const (
	asideDir = "deleted"
	// A folder that was set aside starts its name with the time of its end. Renaming it keeps it for good.
	asideLayout = "until-2006-01-02T1504Z"

	retry = 10 * time.Second
	// longestSleep bounds how late we notice that the wall clock has moved.
	longestSleep = time.Hour
)

// A Keeper keeps the volumes of one node.
type Keeper struct {
	Dir      string
	NodeName string
	Client   corev1client.CoreV1Interface
}

// Run works until the context ends.
func (k *Keeper) Run(ctx context.Context) {
	changed := wake.New()
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewFilteredListWatchFromClient(k.Client.RESTClient(), "persistentvolumes", "", func(o *metav1.ListOptions) {
			o.LabelSelector = cluster.VolumeNodeLabel + "=" + cluster.VolumeNode(k.NodeName)
		}),
		ObjectType: &corev1.PersistentVolume{},
		Handler:    wake.OnChange(changed.Raise),
	})
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { informer.RunWithContext(ctx) })

	// Removing a large folder takes long, and must not keep a new one from being made.
	setAside := wake.New()
	running.Go(func() { repeat(ctx, setAside, func() (time.Duration, error) { return k.purge(time.Now()) }) })
	repeat(ctx, changed, func() (_ time.Duration, err error) {
		for _, item := range store.List() {
			pv := item.(*corev1.PersistentVolume)
			if err = errors.Join(err, k.sync(ctx, pv)); pv.DeletionTimestamp != nil {
				setAside.Raise()
			}
		}
		return 0, err
	})
}

// repeat runs a pass at once, when woken, and after the time that it returns unless that is zero.
func repeat(ctx context.Context, woken wake.Signal, pass func() (time.Duration, error)) {
	for ctx.Err() == nil {
		wait, err := pass()
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot look after the node's volumes; retrying")
			wait = max(wait, retry+rand.N(retry/2))
		}
		var due <-chan time.Time
		if wait > 0 {
			due = time.After(wait)
		}
		select {
		case <-ctx.Done():
		case <-woken:
		case <-due:
		}
	}
}

func (k *Keeper) sync(ctx context.Context, pv *corev1.PersistentVolume) error {
	finalizers, err := k.step(pv, time.Now())
	if err == nil && !slices.Equal(finalizers, pv.Finalizers) {
		pv = pv.DeepCopy()
		pv.Finalizers = finalizers
		_, err = k.Client.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
	}
	if err == nil || apierrors.IsConflict(err) || apierrors.IsNotFound(err) { // A newer event is on its way.
		return nil
	}
	return fmt.Errorf("volume %s: %w", pv.Name, err)
}

// step brings a volume's folder up to date, and returns the finalizers that the volume should then have.
func (k *Keeper) step(pv *corev1.PersistentVolume, now time.Time) ([]string, error) {
	folder, made := filepath.Join(k.Dir, pv.Name), slices.Contains(pv.Finalizers, cluster.FolderFinalizer)
	ours := strings.HasPrefix(pv.Name, "pvc-") && pv.Spec.Local != nil && pv.Spec.Local.Path == folder
	switch {
	case pv.DeletionTimestamp == nil && ours && !made:
		// It is made only once. If it is missing later, a disk is, and an empty folder would hide that.
		return append(slices.Clip(pv.Finalizers), cluster.FolderFinalizer), k.create(folder)
	case pv.DeletionTimestamp == nil || slices.Contains(pv.Finalizers, cluster.VolumeProtection):
		return pv.Finalizers, nil
	}
	var err error
	if ours && pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		err = k.setAside(folder, pv, now)
	}
	return slices.DeleteFunc(slices.Clone(pv.Finalizers), func(f string) bool { return f == cluster.FolderFinalizer }), err
}

// create opens the folder to any user of a pod. The one above keeps the host's users out.
func (k *Keeper) create(folder string) error {
	if err := os.MkdirAll(k.Dir, 0o700); err != nil {
		return err
	}
	if err := os.Mkdir(folder, 0o700); errors.Is(err, fs.ErrExist) {
		// It may hold restored data, whose modes are not ours to change.
		if entries, err := os.ReadDir(folder); err != nil || len(entries) > 0 {
			return err
		}
	} else if err != nil {
		return err
	}
	return errors.Join(os.Chmod(folder, 0o777), flush(k.Dir))
}

func (k *Keeper) setAside(folder string, pv *corev1.PersistentVolume, now time.Time) error {
	name := []string{asidePrefix(pv, now)}
	if ref := pv.Spec.ClaimRef; ref != nil {
		name = append(name, filepath.Base(ref.Namespace), filepath.Base(ref.Name))
	}
	label := strings.Join(name, "_")
	aside := filepath.Join(k.Dir, asideDir)
	if err := os.MkdirAll(aside, 0o700); err != nil {
		return err
	}
	const longestName = 255
	err := os.Rename(folder, filepath.Join(aside, label[:min(len(label), max(longestName-len(pv.Name)-1, 0))]+"_"+pv.Name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return errors.Join(err, flush(aside), flush(k.Dir))
}

// asidePrefix says how long a deleted volume's data stays. A time that cannot be read, such as "30d", may
// have meant longer than any that we would guess.
func asidePrefix(pv *corev1.PersistentVolume, now time.Time) string {
	keep, err := time.ParseDuration(cmp.Or(pv.Annotations[cluster.KeepDeletedAnnotation], cluster.DefaultKeepDeleted.String()))
	if err != nil || keep < 0 {
		return "kept"
	}
	if now.Before(pv.DeletionTimestamp.Time) { // This host's clock is behind, and will jump.
		now = pv.DeletionTimestamp.Time
	}
	return now.Add(keep).UTC().Format(asideLayout)
}

// purge removes the folders whose time is up, and returns when to look again.
func (k *Keeper) purge(now time.Time) (wait time.Duration, _ error) {
	aside := filepath.Join(k.Dir, asideDir)
	entries, err := os.ReadDir(aside)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	for _, entry := range entries {
		stamp, _, _ := strings.Cut(entry.Name(), "_")
		until, parseErr := time.Parse(asideLayout, stamp)
		if parseErr != nil {
			continue
		}
		if wait = longestSleep; !until.After(now) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(aside, entry.Name())))
		}
	}
	return wait, err
}

// flush makes a change to a folder's entries outlast a power cut.
func flush(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
