package controlplane

import (
	"context"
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

func TestEventsAreStoredToExpire(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	var err error
	opts.Listener, err = net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	plane, err := Start(t.Context(), opts)
	check(t, err)
	defer plane.Stop()
	config, err := plane.AdminConfig()
	check(t, err)
	_, err = kubernetes.NewForConfigOrDie(config).CoreV1().Events("default").Create(t.Context(), &corev1.Event{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, metav1.CreateOptions{})
	check(t, err)
	plane.Stop()

	store, err := startEtcd(t.Context(), opts.Dir, storeQuota)
	check(t, err)
	defer store.stop()
	stored, err := store.client.Get(t.Context(), "/registry/core/events/default/a")
	check(t, err)
	lease, err := store.client.TimeToLive(t.Context(), clientv3.LeaseID(stored.Kvs[0].Lease))
	check(t, err)
	if left := time.Duration(lease.TTL) * time.Second; left < 55*time.Minute || left > 65*time.Minute {
		t.Errorf("after a restart the Event has %v left, want about an hour", left)
	}
}

func TestTheStoreStartsWhileItReplaysALongLog(t *testing.T) {
	t.Parallel()
	dir := testOptions(t).Dir
	for start := range 20 {
		store, err := startEtcd(t.Context(), dir, storeQuota)
		check(t, err)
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

func TestWatchesSurviveABurstOfCancellations(t *testing.T) {
	t.Parallel()
	store, err := startEtcd(t.Context(), testOptions(t).Dir, storeQuota)
	check(t, err)
	defer store.stop()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	survivor := store.client.Watch(ctx, "key")
	for round := range 20 {
		brief, end := context.WithCancel(ctx)
		for range 100 {
			store.client.Watch(brief, "key")
		}
		end()
		_, err := store.client.Put(ctx, "key", "value")
		check(t, err)
		if response := <-survivor; len(response.Events) != 1 {
			t.Fatalf("after round %d the watch delivered %v", round, response)
		}
	}
}
