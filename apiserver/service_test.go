package apiserver_test

import (
	"fmt"
	"net/netip"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/controlplane"
	clusterfacts "wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/wherrytest"
)

func newService(name string, kind corev1.ServiceType) *corev1.Service {
	return &corev1.Service{ObjectMeta: named(name), Spec: corev1.ServiceSpec{Type: kind, Ports: []corev1.ServicePort{{Port: 80}}}}
}

func TestATinyRangeIsNeverOverbookedOrLeaked(t *testing.T) {
	t.Parallel()
	// A /28 has 14 addresses, of which the API and DNS have two.
	const free = 12
	options := []wherrytest.Option{wherrytest.WithoutControllers(), wherrytest.WithDataDir(t.TempDir()), wherrytest.WithControlPlane(func(o *controlplane.Options) {
		o.Network = func(*clusterfacts.Network) (clusterfacts.Network, error) {
			network := wherrytest.Network
			network.ServiceCIDR = netip.MustParsePrefix("10.96.0.0/28")
			return network, nil
		}
	})}
	for round := range 3 {
		t.Run(fmt.Sprint("start ", round), func(t *testing.T) {
			services := kubernetes.NewForConfigOrDie(wherrytest.Start(t, options...)).CoreV1().Services("default")
			for _, old := range ok(services.List(t.Context(), metav1.ListOptions{LabelSelector: "!provider"}))(t).Items {
				must(t, services.Delete(t.Context(), old.Name, remove))
			}
			var racers sync.WaitGroup
			for i := range 40 {
				racers.Go(func() {
					options := create
					if i%4 == 0 {
						options.DryRun = []string{metav1.DryRunAll}
					}
					// Names collide too, and a creation that fails for that must hold nothing.
					_, _ = services.Create(t.Context(), newService(fmt.Sprint("s", i/2), corev1.ServiceTypeNodePort), options)
				})
			}
			racers.Wait()
			refused(t, errOf(services.Create(t.Context(), newService("extra", ""), create)), metav1.StatusReasonInternalError, "range is full")
			created := ok(services.List(t.Context(), metav1.ListOptions{LabelSelector: "!provider"}))(t).Items
			ips, ports := sets.New[string](), sets.New[int32]()
			for _, s := range created {
				ips.Insert(s.Spec.ClusterIP)
				ports.Insert(s.Spec.Ports[0].NodePort)
			}
			if len(created) != free || len(ips) != free || len(ports) != free {
				t.Errorf("%d Services have %d addresses and %d ports, want %d of each", len(created), len(ips), len(ports), free)
			}
		})
	}
}

func TestAChangeOfTypeKeepsAndReleasesWhatItShould(t *testing.T) {
	services := admin.CoreV1().Services(newNamespace(t))
	first := ok(services.Create(t.Context(), newService("a", corev1.ServiceTypeNodePort), create))(t)
	ip, port := first.Spec.ClusterIP, first.Spec.Ports[0].NodePort
	samePort, sameIP := newService("b", corev1.ServiceTypeNodePort), newService("c", "")
	samePort.Spec.Ports[0].NodePort, sameIP.Spec.ClusterIP = port, ip

	again := ok(services.Update(t.Context(), newService("a", corev1.ServiceTypeNodePort), update))(t)
	if again.Spec.ClusterIP != ip || again.Spec.Ports[0].NodePort != port {
		t.Errorf("a manifest that names neither changed the address or port: %v", again.Spec)
	}
	refused(t, errOf(services.Create(t.Context(), samePort, create)), metav1.StatusReasonInvalid, "provided port is already allocated")
	refused(t, admin.NetworkingV1().IPAddresses().Delete(t.Context(), ip, remove), metav1.StatusReasonForbidden, "when its Service does")

	again.Spec.Type = corev1.ServiceTypeClusterIP
	again = ok(services.Update(t.Context(), again, update))(t)
	ok(services.Create(t.Context(), samePort, create))(t)
	refused(t, errOf(services.Create(t.Context(), sameIP, create)), metav1.StatusReasonInvalid, "provided IP is already allocated")

	again.Spec.Type, again.Spec.ExternalName = corev1.ServiceTypeExternalName, "a.example"
	ok(services.Update(t.Context(), again, update))(t)
	ok(services.Create(t.Context(), sameIP, create))(t)
}

func TestIPv6IsRefusedByName(t *testing.T) {
	service := newService("a", "")
	service.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol}
	refused(t, errOf(admin.CoreV1().Services(newNamespace(t)).Create(t.Context(), service, create)), metav1.StatusReasonInvalid, "IPv6 is not supported")
}

func TestTheDNSServiceComesBack(t *testing.T) {
	t.Parallel()
	services := admin.CoreV1().Services("kube-system")
	must(t, services.Delete(t.Context(), "kube-dns", remove))
	eventually(t, "it has its address again", func() bool {
		service, err := services.Get(t.Context(), "kube-dns", get)
		return err == nil && service.Spec.ClusterIP == wherrytest.Network.DNSAddr().String()
	})
}

func TestAHealthCheckCannotShareANodePort(t *testing.T) {
	service := newService("a", corev1.ServiceTypeLoadBalancer)
	service.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	service.Spec.Ports[0].NodePort, service.Spec.HealthCheckNodePort = 30042, 30042
	refused(t, errOf(admin.CoreV1().Services(newNamespace(t)).Create(t.Context(), service, create)), metav1.StatusReasonInvalid, "spec.healthCheckNodePort")
}

func TestTheServerStartsThoughItsAddressIsTaken(t *testing.T) {
	t.Parallel()
	options := []wherrytest.Option{wherrytest.WithoutControllers(), wherrytest.WithDataDir(t.TempDir())}
	t.Run("an editor takes it", func(t *testing.T) {
		services := kubernetes.NewForConfigOrDie(wherrytest.Start(t, options...)).CoreV1().Services("default")
		alias, squatter := newService("kubernetes", corev1.ServiceTypeExternalName), newService("squatter", "")
		alias.Spec.ExternalName, squatter.Spec.ClusterIP = "a.example", wherrytest.Network.APIAddr().String()
		ok(services.Update(t.Context(), alias, update))(t)
		ok(services.Create(t.Context(), squatter, create))(t)
		must(t, services.Delete(t.Context(), "kubernetes", remove))
	})
	t.Run("an administrator frees it", func(t *testing.T) {
		services := kubernetes.NewForConfigOrDie(wherrytest.Start(t, options...)).CoreV1().Services("default")
		must(t, services.Delete(t.Context(), "squatter", remove))
		eventually(t, "the API has its address again", func() bool {
			service, err := services.Get(t.Context(), "kubernetes", get)
			return err == nil && service.Spec.ClusterIP == wherrytest.Network.APIAddr().String()
		})
	})
}
