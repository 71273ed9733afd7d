package controlplane

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testOptions(t *testing.T) Options {
	dir, err := datadir.Open(t.TempDir())
	check(t, err)
	t.Cleanup(func() { check(t, dir.Close()) })
	return Options{
		Dir: dir, Address: netip.MustParseAddr("127.0.0.1"), NoControllers: true,
		Network: func(*cluster.Network) (cluster.Network, error) {
			return cluster.Network{PodCIDR: netip.MustParsePrefix("10.1.0.0/16"), ServiceCIDR: netip.MustParsePrefix("10.2.0.0/28"), Domain: cluster.DefaultDomain}, nil
		},
	}
}

func listen(t *testing.T, address string) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	check(t, err)
	return listener
}

func startPlane(t *testing.T, opts Options) (*ControlPlane, *kubernetes.Clientset) {
	t.Helper()
	opts.Listener = listen(t, "127.0.0.1:0")
	plane, err := Start(t.Context(), opts)
	check(t, err)
	t.Cleanup(plane.Stop)
	config, err := plane.AdminConfig()
	check(t, err)
	config.QPS = -1
	return plane, kubernetes.NewForConfigOrDie(config)
}

func TestEventsAreStoredToExpire(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	plane, client := startPlane(t, opts)
	_, err := client.CoreV1().Events("default").Create(t.Context(), &corev1.Event{Name: "a"}, metav1.CreateOptions{})
	check(t, err)
	plane.Stop()

	plane, _ = startPlane(t, opts)
	stored, err := plane.client.Get(t.Context(), "/registry/core/events/default/a")
	check(t, err)
	lease, err := plane.client.TimeToLive(t.Context(), clientv3.LeaseID(stored.Kvs[0].Lease))
	check(t, err)
	if left := time.Duration(lease.TTL) * time.Second; left < 55*time.Minute || left > 65*time.Minute {
		t.Errorf("after a restart the Event has %v left, want about an hour", left)
	}
}

const smallQuota = 8 << 20

var ballast = strings.Repeat("x", 512<<10)

func TestAStoreFullOfObjectsStartsAndRecoversOnceTheyAreDeleted(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	opts.storeQuota = smallQuota
	run := func(use func(corev1client.ConfigMapInterface)) {
		plane, client := startPlane(t, opts)
		defer plane.Stop()
		use(client.CoreV1().ConfigMaps("default"))
	}
	add := func(maps corev1client.ConfigMapInterface, name string) error {
		_, err := maps.Create(t.Context(), &corev1.ConfigMap{Name: name, Data: map[string]string{"a": ballast}}, metav1.CreateOptions{})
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
	rotating.RotateEncryptionKey, rotating.Listener = true, listen(t, "127.0.0.1:0")
	if _, err := Start(t.Context(), rotating); err == nil || !strings.Contains(err.Error(), "too full") {
		t.Fatalf("a rotation: got %v, want a refusal", err)
	}
	run(func(maps corev1client.ConfigMapInterface) {
		check(t, maps.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
	run(func(maps corev1client.ConfigMapInterface) { check(t, add(maps, "more")) })
}
