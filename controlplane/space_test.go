package controlplane

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"wherry.dev/wherry/apiserver/store"
)

const smallQuota = 8 << 20

var ballast = strings.Repeat("x", 512<<10)

func TestAStoreFullOfHistoryTakesWritesAgain(t *testing.T) {
	t.Parallel()
	store, err := startEtcd(t.Context(), testOptions(t).Dir, smallQuota)
	check(t, err)
	defer store.stop()
	for i := 0; err == nil && i < 100; i++ {
		_, err = store.client.Put(t.Context(), "key", ballast)
		store.Server.Backend().ForceCommit()
	}
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("the store did not fill up: %v", err)
	}
	store.reclaim(t.Context())
	_, err = store.client.Put(t.Context(), "other", ballast)
	check(t, err)
	kept, err := store.client.Get(t.Context(), "key")
	if check(t, err); string(kept.Kvs[0].Value) != ballast {
		t.Error("the latest value was not kept")
	}
}

func TestAStoreFullOfObjectsStartsAndRecoversOnceTheyAreDeleted(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	opts.storeQuota = smallQuota
	listen := func() net.Listener {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		return listener
	}
	run := func(use func(corev1client.ConfigMapInterface)) {
		opts.Listener = listen()
		plane, err := Start(t.Context(), opts)
		check(t, err)
		defer plane.Stop()
		config, err := plane.AdminConfig()
		check(t, err)
		config.QPS = -1
		use(kubernetes.NewForConfigOrDie(config).CoreV1().ConfigMaps("default"))
	}
	add := func(maps corev1client.ConfigMapInterface, name string) error {
		_, err := maps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"a": ballast}}, metav1.CreateOptions{})
		return err
	}
	run(func(maps corev1client.ConfigMapInterface) {
		// The store learns its size only when it commits a batch, so these overshoot.
		for i := range 24 {
			_ = add(maps, fmt.Sprint("m", i))
		}
	})
	run(func(maps corev1client.ConfigMapInterface) {
		if err := add(maps, "more"); !store.IsFull(err) {
			t.Fatalf("got %v, want a 507", err)
		}
	})
	rotating := opts
	rotating.RotateEncryptionKey, rotating.Listener = true, listen()
	if _, err := Start(t.Context(), rotating); err == nil || !strings.Contains(err.Error(), "too full") {
		t.Fatalf("a rotation: got %v, want a refusal", err)
	}
	run(func(maps corev1client.ConfigMapInterface) {
		check(t, maps.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
	run(func(maps corev1client.ConfigMapInterface) { check(t, add(maps, "more")) })
}
