package controlplane_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/wherrytest"
)

const password = "correct-horse-battery"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withSecrets starts the cluster in dir, uses it, and stops it.
func withSecrets(t *testing.T, dir string, use func(corev1client.SecretInterface), options ...wherrytest.Option) {
	t.Helper()
	c, err := wherrytest.New(t.Context(), append(options, wherrytest.WithDataDir(dir), wherrytest.WithoutControllers())...)
	must(t, err)
	defer func() { must(t, c.Stop()) }()
	use(kubernetes.NewForConfigOrDie(c.Config).CoreV1().Secrets("default"))
}

// usedFolder returns the data folder of a stopped cluster that holds one Secret.
func usedFolder(t *testing.T) string {
	dir := t.TempDir()
	withSecrets(t, dir, func(secrets corev1client.SecretInterface) {
		_, err := secrets.Create(t.Context(), &corev1.Secret{Name: "a", StringData: map[string]string{"key": password}}, metav1.CreateOptions{})
		must(t, err)
	})
	return dir
}

func TestSecretsStayReadableAndEncryptedAcrossARotation(t *testing.T) {
	t.Parallel()
	dir := usedFolder(t)
	read := func(name string) []byte {
		content, err := os.ReadFile(filepath.Join(dir, name))
		must(t, err)
		return content
	}
	intact := func(secrets corev1client.SecretInterface) {
		secret, err := secrets.Get(t.Context(), "a", metav1.GetOptions{})
		if must(t, err); string(secret.Data["key"]) != password {
			t.Errorf("the Secret reads %q", secret.Data)
		}
	}
	before := read("server.json")
	withSecrets(t, dir, intact, wherrytest.WithControlPlane(func(o *controlplane.Options) { o.RotateEncryptionKey = true }))
	if after := read("server.json"); bytes.Equal(after, before) || bytes.Count(after, []byte(`"secret"`)) != 1 {
		t.Error("the old key was not replaced")
	}
	withSecrets(t, dir, intact)
	if store := read("etcd/member/snap/db"); bytes.Contains(store, []byte(password)) || !bytes.Contains(store, []byte("/registry/core/secrets/default/a")) {
		t.Error("the store holds the Secret in the clear, or not at all")
	}
}

func TestDamageIsReportedAndNeverReplacedByAnEmptyCluster(t *testing.T) {
	t.Parallel()
	original := usedFolder(t)
	garble := func(path string) error { return os.WriteFile(path, bytes.Repeat([]byte("garbage!"), 8192), 0o600) }
	empty := func(path string) error { return os.Truncate(path, 0) }
	for name, tc := range map[string]struct {
		path   string
		damage func(string) error
	}{
		"no store":         {"etcd", os.RemoveAll},
		"no database":      {"etcd/member/snap/db", os.Remove},
		"garbled database": {"etcd/member/snap/db", garble},
		"short database":   {"etcd/member/snap/db", func(path string) error { return os.Truncate(path, 5*4096) }},
		"garbled pages": {"etcd/member/snap/db", func(path string) error {
			content, err := os.ReadFile(path)
			return errors.Join(err, os.WriteFile(path, append(content[:2*4096], bytes.Repeat([]byte("garbage!"), len(content)/8)...), 0o600))
		}},
		"no log":      {"etcd/member/wal/0000000000000000-0000000000000000.wal", os.Remove},
		"garbled log": {"etcd/member/wal/0000000000000000-0000000000000000.wal", garble},
		"no keys":     {"server.json", os.Remove},
		"empty keys":  {"server.json", empty},
		"neither keys nor store": {".", func(dir string) error {
			return errors.Join(os.Remove(filepath.Join(dir, "server.json")), os.RemoveAll(filepath.Join(dir, "etcd")))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			must(t, os.CopyFS(dir, os.DirFS(original)))
			must(t, tc.damage(filepath.Join(dir, tc.path)))
			c, err := wherrytest.New(t.Context(), wherrytest.WithDataDir(dir))
			if err == nil {
				must(t, c.Stop())
			}
			if err == nil || !strings.Contains(err.Error(), "restore") {
				t.Errorf("got %v, want a refusal that says to restore", err)
			}
		})
	}
}

// A rotation drops the store's history, as compaction does in time.
func TestAVersionFromDroppedHistoryIsGone(t *testing.T) {
	t.Parallel()
	withSecrets(t, usedFolder(t), func(secrets corev1client.SecretInterface) {
		_, err := secrets.List(t.Context(), metav1.ListOptions{ResourceVersion: "2", ResourceVersionMatch: metav1.ResourceVersionMatchExact})
		if !apierrors.IsResourceExpired(err) {
			t.Errorf("a list: got %v", err)
		}
		watch, err := secrets.Watch(t.Context(), metav1.ListOptions{ResourceVersion: "2"})
		must(t, err)
		defer watch.Stop()
		if err := apierrors.FromObject((<-watch.ResultChan()).Object); !apierrors.IsResourceExpired(err) {
			t.Errorf("a watch: got %v", err)
		}
	}, wherrytest.WithControlPlane(func(o *controlplane.Options) { o.RotateEncryptionKey = true }))
}
