package controlplane

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

func restoreFrom(t *testing.T, dir *datadir.Dir, path string) {
	t.Helper()
	archive, err := os.Open(path)
	check(t, err)
	defer archive.Close()
	_, err = Restore(t.Context(), dir, archive, func() error { return nil })
	check(t, err)
}

// The files in testdata were written by the first build of each format, on a host named host-1. Never make them anew.
func TestEveryReleasedFormatOpensWhole(t *testing.T) {
	t.Parallel()
	for name, fill := range map[string]func(*testing.T, *datadir.Dir){
		"folder 1": func(t *testing.T, dir *datadir.Dir) {
			check(t, exec.Command("tar", "-C", dir.Path(), "-xzf", "testdata/format-1/folder.tar.gz").Run())
		},
		"backup 1": func(t *testing.T, dir *datadir.Dir) {
			if os.Geteuid() != 0 {
				t.Skip("the volume in it belongs to root")
			}
			restoreFrom(t, dir, "testdata/format-1/backup.tar.gz")
		},
	} {
		t.Run(name, func(t *testing.T) {
			opts := testOptions(t)
			opts.NodeName, opts.Agent, opts.Upkeep = "host-1", true, true
			fill(t, opts.Dir)
			_, client := startPlane(t, opts)
			volumes, err := client.CoreV1().PersistentVolumes().List(t.Context(), metav1.ListOptions{})
			check(t, err)
			if data, err := os.ReadFile(filepath.Join(volumes.Items[0].Spec.Local.Path, "file")); string(data) != "volume data\n" {
				t.Errorf("the volume holds %q, %v", data, err)
			}
			for path, want := range map[string]string{
				"/api/v1/namespaces/default/secrets/kept":                `"key":"c2VjcmV0IHZhbHVl"`,
				"/api/v1/namespaces/default/services/kept":               `"nodePort":30080`,
				"/api/v1/namespaces/default/persistentvolumeclaims/kept": `"phase":"Bound"`,
				"/api/v1/namespaces/default/pods":                        `"phase":"Running"`,
				"/apis/apps/v1/namespaces/default/deployments/kept":      `"readyReplicas":1`,
				"/apis/example.com/v1/namespaces/default/boats/kept":     `"oars":2`,
			} {
				if got, err := client.RESTClient().Get().AbsPath(path).DoRaw(t.Context()); err != nil || !bytes.Contains(got, []byte(want)) {
					t.Errorf("%s lacks %s: %s, %v", path, want, got, err)
				}
			}
			_, err = client.CoreV1().Services("default").Create(t.Context(), &corev1.Service{
				Name: "rival",
				Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort, Ports: []corev1.ServicePort{{Port: 80, NodePort: 30080}}},
			}, metav1.CreateOptions{})
			if err == nil || !strings.Contains(err.Error(), "allocated") {
				t.Errorf("taking the stored Service's port: got %v", err)
			}
			if taken, upgraded := len(snapshots(opts.Dir)) == 1, strings.HasPrefix(name, "folder"); taken != upgraded {
				t.Errorf("the snapshots are %v, want one only from before an upgrade", snapshots(opts.Dir))
			}
		})
	}
}

func TestAFewSnapshotsAreKeptOfAStoreThatChanged(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	plane, client := startPlane(t, opts)
	for i := range keptSnapshots + 2 {
		_, err := client.CoreV1().Secrets("default").Create(t.Context(), &corev1.Secret{Name: fmt.Sprint("s", i)}, metav1.CreateOptions{})
		check(t, err)
		check(t, plane.writeSnapshot(t.Context()))
	}
	if kept := snapshots(opts.Dir); len(kept) != keptSnapshots {
		t.Errorf("it keeps %v", kept)
	}
	// The server's own first writes may still be under way.
	for tries, before := 0, []string(nil); !slices.Equal(before, snapshots(opts.Dir)); tries++ {
		if before = snapshots(opts.Dir); tries == 20 {
			t.Fatal("an idle store gets a new snapshot each time")
		}
		check(t, plane.writeSnapshot(t.Context()))
	}
	if now := time.Now(); snapshotIsDue(opts.Dir, now) || !snapshotIsDue(opts.Dir, now.Add(snapshotAge)) {
		t.Error("snapshots do not keep their interval")
	}
	plane.Stop()

	t.Log("the message about a damaged store names one that mends it")
	check(t, os.RemoveAll(opts.Dir.Path(etcdFolder)))
	opts.Listener = listen(t, "127.0.0.1:0")
	_, err := Start(t.Context(), opts)
	words := strings.Fields(fmt.Sprint(err))
	restoreFrom(t, opts.Dir, words[len(words)-1])
	_, client = startPlane(t, opts)
	_, err = client.CoreV1().Secrets("default").Get(t.Context(), fmt.Sprint("s", keptSnapshots+1), metav1.GetOptions{})
	check(t, err)
}

func TestCertificatesAreRenewedWhileRunning(t *testing.T) {
	root, err := pki.NewRoot("test")
	check(t, err)
	authority, err := pki.LoadAuthority(root)
	check(t, err)
	c, clock := newCertificates(t.TempDir()), clocktesting.NewFakeClock(time.Now())
	c.clock = clock
	files, err := c.issue("a", authority, pki.Client("a"))
	check(t, err)
	first, err := os.ReadFile(files.Cert)
	check(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	go c.run(ctx)
	for began := clock.Now(); len(c.renewed) == 0; time.Sleep(time.Millisecond) {
		if check(t, ctx.Err()); clock.HasWaiters() && clock.Since(began) < pki.Lifetime/2 {
			clock.Step(24 * time.Hour)
		}
	}
	if now, err := os.ReadFile(files.Cert); err != nil || bytes.Equal(now, first) {
		t.Errorf("halfway through its life the certificate is the same: %v", err)
	}
}

func TestARestoredServerWithoutAnAgentTakesASnapshotAtAnUpgrade(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	opts.NodeName, opts.Upkeep = "a", true
	plane, _ := startPlane(t, opts)
	archive := filepath.Join(t.TempDir(), "backup")
	_, err := Control{Dir: opts.Dir.Path()}.Save(t.Context(), archive, false)
	check(t, err)
	plane.Stop()
	restoreFrom(t, opts.Dir, archive)
	plane, _ = startPlane(t, opts)
	check(t, plane.change(func(id *identity) { id.Build = "older" }))
	plane.Stop()
	if startPlane(t, opts); len(snapshots(opts.Dir)) != 1 {
		t.Errorf("the snapshots are %v, want one", snapshots(opts.Dir))
	}
}
