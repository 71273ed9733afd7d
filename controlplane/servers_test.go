package controlplane

import (
	"fmt"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/internal/cluster"
)

func TestTwoServersOnOneStoreNeverGiveAnAddressTwice(t *testing.T) {
	t.Parallel()
	first, client := startPlane(t, testOptions(t))
	opts := first.opts
	opts.Listener = listen(t, "127.0.0.1:0")
	second := newControlPlane(opts)
	defer second.Stop()
	second.identity, second.ca, second.client, second.roster = first.identity, first.ca, first.client, first.roster
	check(t, second.startServer(t.Context()))
	config, err := second.AdminConfig()
	check(t, err)
	config.QPS = -1
	clients := []*kubernetes.Clientset{client, kubernetes.NewForConfigOrDie(config)}

	var racers sync.WaitGroup
	for i := range 60 {
		racers.Go(func() {
			// Most are refused, since the range has 14 addresses.
			_, _ = clients[i%2].CoreV1().Services("default").Create(t.Context(), &corev1.Service{
				Name: fmt.Sprint("s", i), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}},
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

func TestADeposedLeaderWritesNothing(t *testing.T) {
	t.Parallel()
	plane, admin := startPlane(t, testOptions(t))
	config, err := plane.AdminConfig()
	check(t, err)
	view := plane.roster.View()
	leader := kubernetes.NewForConfigOrDie(apiserver.Fenced(config, view.Term)).CoreV1()
	ctx := t.Context()
	service := func(name string) *corev1.Service {
		return &corev1.Service{Name: name, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}
	}
	made, err := leader.ConfigMaps("default").Create(ctx, &corev1.ConfigMap{Name: "a"}, metav1.CreateOptions{})
	check(t, err)
	if _, err = leader.ConfigMaps("default").Create(ctx, &corev1.ConfigMap{Name: "a"}, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		t.Errorf("a second create within the term: got %v, want that it exists", err)
	}
	_, err = leader.Services("default").Create(ctx, service("a"), metav1.CreateOptions{})
	check(t, err)

	// As when its lease runs out. The server then leads again, in another term.
	_, err = plane.client.Delete(ctx, view.Term.Key)
	check(t, err)
	for now := view; now.Term == view.Term || now.Term.Key == ""; now = plane.roster.View() {
		<-now.Stale
	}
	made.Data = map[string]string{"by": "the old leader"}
	_, updateErr := leader.ConfigMaps("default").Update(ctx, made, metav1.UpdateOptions{})
	_, createErr := leader.Services("default").Create(ctx, service("b"), metav1.CreateOptions{})
	for verb, err := range map[string]error{"update": updateErr, "create": createErr, "delete": leader.Services("default").Delete(ctx, "a", metav1.DeleteOptions{})} {
		if !apierrors.IsForbidden(err) || !apierrors.HasStatusCause(err, cluster.TermEndedCause) {
			t.Errorf("%s: got %v, want a refusal that names the term's end", verb, err)
		}
	}
	stored, err := admin.CoreV1().ConfigMaps("default").Get(ctx, "a", metav1.GetOptions{})
	if check(t, err); stored.ResourceVersion != made.ResourceVersion {
		t.Error("the refused update was stored")
	}
}
