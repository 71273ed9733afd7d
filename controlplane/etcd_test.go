package controlplane

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
)

func TestEventsAreStoredToExpire(t *testing.T) {
	t.Parallel()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := datadir.Open(t.TempDir())
	check(err)
	defer dir.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	plane, err := Start(t.Context(), Options{
		Dir: dir, Listener: listener, Address: netip.MustParseAddr("127.0.0.1"), NoControllers: true,
		Network: func(*cluster.Network) (cluster.Network, error) {
			return cluster.Network{PodCIDR: netip.MustParsePrefix("10.1.0.0/16"), ServiceCIDR: netip.MustParsePrefix("10.2.0.0/16"), Domain: cluster.DefaultDomain}, nil
		},
	})
	check(err)
	defer plane.Stop()
	config, err := plane.AdminConfig()
	check(err)
	_, err = kubernetes.NewForConfigOrDie(config).CoreV1().Events("default").Create(t.Context(), &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, metav1.CreateOptions{})
	check(err)
	plane.Stop()

	store, err := startEtcd(t.Context(), dir)
	check(err)
	defer store.stop()
	stored, err := store.client.Get(t.Context(), "/registry/core/events/default/a")
	check(err)
	lease, err := store.client.TimeToLive(t.Context(), clientv3.LeaseID(stored.Kvs[0].Lease))
	check(err)
	if left := time.Duration(lease.TTL) * time.Second; left < 55*time.Minute || left > 65*time.Minute {
		t.Errorf("after a restart the Event has %v left, want about an hour", left)
	}
}

func TestTheStoreStartsWhileItReplaysALongLog(t *testing.T) {
	t.Parallel()
	dir, err := datadir.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	defer dir.Close()
	for start := range 20 {
		store, err := startEtcd(t.Context(), dir)
		if err != nil {
			t.Fatal(err)
		}
		for range 30 {
			_, err = store.client.Put(t.Context(), "key", "value")
		}
		stored, getErr := store.client.Get(t.Context(), "key")
		store.stop()
		if err := errors.Join(err, getErr); err != nil || stored.Kvs[0].Version != int64(30*(start+1)) {
			t.Fatalf("start %d: got %v, %v", start, stored, err)
		}
	}
}
