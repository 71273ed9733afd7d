package pods

import (
	"context"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/refs"
)

// slowEngine runs a sandbox and the container "app", and takes a second to list them.
type slowEngine struct {
	engine.Containers
	clock *clocktesting.FakeClock
}

func (e slowEngine) List(context.Context, types.UID) ([]engine.Summary, error) {
	e.clock.Step(time.Second)
	return []engine.Summary{{ID: "S", State: engine.Running}, {ID: "app0", State: engine.Running}}, nil
}

func (slowEngine) Inspect(_ context.Context, id string) (engine.Container, error) {
	if id == "S" {
		return up("", 0).Container, nil
	}
	return up("app", 0).Container, nil
}

type noAddresses struct{ Network }

func (noAddresses) Address(types.UID) (netip.Addr, bool) { return netip.Addr{}, false }

// agreeableAPI takes any status.
type (
	agreeableAPI  struct{ corev1client.CoreV1Interface }
	agreeablePods struct{ corev1client.PodInterface }
)

func (agreeableAPI) Pods(string) corev1client.PodInterface { return agreeablePods{} }

func (agreeablePods) UpdateStatus(_ context.Context, pod *corev1.Pod, _ metav1.UpdateOptions) (*corev1.Pod, error) {
	return pod, nil
}

func TestTokenThatFallsDueDuringAPassIsNotForgotten(t *testing.T) {
	clock := clocktesting.NewFakeClock(epoch)
	m := &Manager{Config: Config{
		Dir: t.TempDir(), Clock: clock, Containers: slowEngine{clock: clock}, Network: noAddresses{}, Client: agreeableAPI{}, Objects: &refs.Cache{},
	}}
	w := m.newWorker(t.Context(), podOf("containers: [{name: app}]"))
	w.Wired, w.refresh = "S", refreshState{current: true, renewAt: epoch.Add(time.Millisecond)}
	if recheckIn, err := w.pass(t.Context()); err != nil || recheckIn <= 0 || recheckIn > time.Second {
		t.Errorf("the next pass is in %s (zero is never), with error %v", recheckIn, err)
	}
}
