package node_test

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/node"
	"wherry.dev/wherry/wherrytest"
)

func keep(t *testing.T, client kubernetes.Interface) (k *node.Keeper, stop func()) {
	factory := informers.NewSharedInformerFactory(client, 0)
	k, err := node.New(node.Config{
		Client: client.CoreV1().Nodes(), Informer: factory.Core().V1().Nodes(), PodCIDR: func(netip.Prefix) {},
		Host: node.Host{
			Name: "n", IP: netip.MustParseAddr("192.0.2.1"), Engine: func() engine.Info { return engine.Info{Name: "docker"} },
			Capacity: corev1.ResourceList{"cpu": resource.MustParse("2")}, Reserved: corev1.ResourceList{"cpu": resource.MustParse("500m")},
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	var parts sync.WaitGroup
	factory.StartWithContext(ctx)
	parts.Go(func() { k.Run(ctx) })
	stop = func() { cancel(); parts.Wait(); factory.Shutdown() }
	t.Cleanup(stop)
	select {
	case <-k.Ready():
	case <-time.After(time.Minute):
		t.Fatal("the node did not become Ready")
	}
	parts.Go(func() {
		(&node.Heartbeat{Client: client.CoordinationV1().Leases(corev1.NamespaceNodeLease), Node: k.Current}).Run(ctx)
	})
	return k, stop
}

func TestNodeStatusIsMendedAndOtherwiseLeftAlone(t *testing.T) {
	client := kubernetes.NewForConfigOrDie(wherrytest.Start(t))
	await := func(what string, met func(*corev1.Node, corev1.NodeCondition) bool) (n *corev1.Node) {
		t.Helper()
		err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true, func(ctx context.Context) (_ bool, err error) {
			n, err = client.CoreV1().Nodes().Get(ctx, "n", metav1.GetOptions{})
			for _, c := range n.Status.Conditions {
				if c.Type == corev1.NodeReady {
					return met(n, c), nil
				}
			}
			return false, err
		})
		if err != nil {
			t.Fatalf("waiting for %s: %v: %+v", what, err, n.Status)
		}
		return n
	}
	k, stop := keep(t, client)
	if cpu := k.Current().Status.Allocatable.Cpu().String(); cpu != "1500m" {
		t.Errorf("%s of CPU is allocatable, want 1500m", cpu)
	}

	k.SetProblem("Docker", errors.New("is down"))
	await("the problem", func(_ *corev1.Node, c corev1.NodeCondition) bool {
		return c.Status == "False" && c.Message == "Docker: is down"
	})
	k.SetProblem("Docker", nil)

	patch := `{"status": {"capacity": {"example.com/gpu": "1"}, "conditions": [{"type": "Ready", "status": "Unknown"}]}}`
	if _, err := client.CoreV1().Nodes().Patch(t.Context(), "n", types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, "status"); err != nil {
		t.Fatal(err)
	}
	before := await("Ready, with the new resource", func(n *corev1.Node, c corev1.NodeCondition) bool {
		return c.Status == "True" && n.Status.Allocatable.Name("example.com/gpu", "").Value() == 1
	})

	stop()
	time.Sleep(time.Second) // A rewrite within the same second would not show in the times.
	k, _ = keep(t, client)
	if after := k.Current(); after.Status.String() != before.Status.String() {
		t.Errorf("a restart changed the status from\n%s\nto\n%s", &before.Status, &after.Status)
	}
	lease, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), "n", metav1.GetOptions{})
	if err != nil || len(lease.OwnerReferences) != 1 || lease.OwnerReferences[0].UID != before.UID {
		t.Errorf("the Node does not own its Lease: %v, %v", lease.OwnerReferences, err)
	}
}
