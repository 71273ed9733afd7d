package controlplane

import (
	"fmt"
	"net"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/internal/pki"
)

func TestTwoServersOnOneStoreNeverGiveAnAddressTwice(t *testing.T) {
	t.Parallel()
	opts := testOptions(t)
	id, err := loadIdentity(opts.Dir, opts.Network)
	check(t, err)
	store, err := startEtcd(t.Context(), opts.Dir, storeQuota)
	check(t, err)
	defer store.stop()

	var clients []*kubernetes.Clientset
	for range 2 {
		opts.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		c := newControlPlane(opts)
		defer c.Stop()
		c.identity = id
		c.ca, err = pki.LoadAuthority(id.CA)
		check(t, err)
		_, err = c.startServer(t.Context(), store)
		check(t, err)
		config, err := c.AdminConfig()
		check(t, err)
		config.QPS = -1
		clients = append(clients, kubernetes.NewForConfigOrDie(config))
	}

	var racers sync.WaitGroup
	for i := range 60 {
		racers.Go(func() {
			// Most are refused, since the range has 14 addresses.
			_, _ = clients[i%2].CoreV1().Services("default").Create(t.Context(), &corev1.Service{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("s", i)}, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}},
			}, metav1.CreateOptions{})
		})
	}
	racers.Wait()
	services, err := clients[0].CoreV1().Services("").List(t.Context(), metav1.ListOptions{})
	check(t, err)
	addresses := sets.New[string]()
	for _, service := range services.Items {
		addresses.Insert(service.Spec.ClusterIP)
	}
	if len(services.Items) != 14 || len(addresses) != 14 {
		t.Errorf("%d Services have %d addresses, want 14 of each", len(services.Items), len(addresses))
	}
}
