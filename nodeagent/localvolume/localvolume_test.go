package localvolume

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/internal/cluster"
)

var epoch = time.Date(2030, time.March, 1, 12, 0, 0, 0, time.UTC)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// inUse returns a volume whose folder has been made, and a file in it.
func inUse(t *testing.T) (k *Keeper, pv *corev1.PersistentVolume, file string) {
	k, pv = &Keeper{Dir: filepath.Join(t.TempDir(), "volumes")}, &corev1.PersistentVolume{}
	pv.Name, pv.Annotations = "pvc-1", map[string]string{cluster.KeepDeletedAnnotation: "48h"}
	pv.Spec.Local, pv.Spec.ClaimRef = &corev1.LocalVolumeSource{Path: filepath.Join(k.Dir, pv.Name)}, &corev1.ObjectReference{Namespace: "shop", Name: "db"}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	var err error
	pv.Finalizers, err = k.step(pv, epoch)
	must(t, err)
	file = filepath.Join(pv.Spec.Local.Path, "data")
	must(t, os.WriteFile(file, nil, 0o600))
	return k, pv, file
}

func release(pv *corev1.PersistentVolume) {
	pv.DeletionTimestamp, pv.Status.Phase = &metav1.Time{Time: epoch}, corev1.VolumeReleased
}

func TestDeletedDataIsKeptUntilItsTimeIsUp(t *testing.T) {
	k, pv, file := inUse(t)
	release(pv)
	for range 2 { // We may be killed before the finalizer is off. The host's clock has not been set yet.
		if finalizers, err := k.step(pv, time.Unix(0, 0)); err != nil || len(finalizers) > 0 {
			t.Fatalf("got the finalizers %v and %v", finalizers, err)
		}
	}
	aside, renamed := filepath.Join(k.Dir, "deleted", "until-2030-03-03T1200Z_shop_db_pvc-1", "data"), filepath.Join(k.Dir, "deleted", "keep")
	must(t, os.Mkdir(renamed, 0o700))
	for _, age := range []time.Duration{47 * time.Hour, 48 * time.Hour} {
		_, err := k.purge(epoch.Add(age))
		must(t, err)
		if exists(file) || !exists(renamed) || exists(aside) != (age < 48*time.Hour) {
			t.Errorf("after %v: in place %t, aside %t, renamed %t", age, exists(file), exists(aside), exists(renamed))
		}
	}
}

func TestDataStaysIfItsTimeCannotBeRead(t *testing.T) {
	for _, keep := range []string{"30d", "forever", "-1h"} {
		k, pv, _ := inUse(t)
		pv.Annotations[cluster.KeepDeletedAnnotation] = keep
		release(pv)
		_, err := k.step(pv, epoch)
		must(t, err)
		if _, err := k.purge(epoch.AddDate(10, 0, 0)); err != nil || !exists(filepath.Join(k.Dir, "deleted", "kept_shop_db_pvc-1", "data")) {
			t.Errorf("%s: the data is gone, or the error is %v", keep, err)
		}
	}
}

func TestNothingElseMovesData(t *testing.T) {
	for name, change := range map[string]func(*corev1.PersistentVolume){
		"retained": func(pv *corev1.PersistentVolume) {
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		},
		"still bound":   func(pv *corev1.PersistentVolume) { pv.Status.Phase = corev1.VolumeBound },
		"protected":     func(pv *corev1.PersistentVolume) { pv.Finalizers = append(pv.Finalizers, cluster.VolumeProtection) },
		"only released": func(pv *corev1.PersistentVolume) { pv.DeletionTimestamp = nil },
		"another path":  func(pv *corev1.PersistentVolume) { pv.Spec.Local.Path = "/srv" },
	} {
		k, pv, file := inUse(t)
		release(pv)
		change(pv)
		if _, err := k.step(pv, epoch); err != nil || !exists(file) {
			t.Errorf("%s: the data moved, or the error is %v", name, err)
		}
	}
}

func TestFolderIsOpenToPodsOnlyAndMadeOnce(t *testing.T) {
	k, pv, _ := inUse(t)
	for path, want := range map[string]os.FileMode{k.Dir: 0o700, pv.Spec.Local.Path: 0o777} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want {
			t.Errorf("%s: got %v and %v, want the mode %v", path, info, err, want)
		}
	}
	must(t, os.RemoveAll(pv.Spec.Local.Path))
	if _, err := k.step(pv, epoch); err != nil || exists(pv.Spec.Local.Path) {
		t.Errorf("a lost folder came back empty, or the error is %v", err)
	}
}
