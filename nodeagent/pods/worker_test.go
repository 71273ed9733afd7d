package pods

import (
	"context"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/clock"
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

func TestAReportedLackOfMemoryOutlastsTheEnginesKnowledgeOfIt(t *testing.T) {
	pod, ended := podOf("containers: [{name: app}]"), up("app", 0, exit(137))
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "app", State: corev1.ContainerState{
		Terminated: &corev1.ContainerStateTerminated{ContainerID: idScheme + ended.ID, ExitCode: 137, Reason: reasonOOMKilled},
	}}}
	m := &Manager{Config: Config{Dir: t.TempDir(), Clock: clock.RealClock{}, Objects: &refs.Cache{}}}
	w := m.newWorker(t.Context(), pod)
	w.Pod = pod
	w.learn(t.Context(), ended.Container)
	if got := terminated(w.instances[ended.ID]).Reason; got != reasonOOMKilled {
		t.Errorf("after the agent's restart the reason is %s", got)
	}
}

// staleEngine lists the exited container "app" for ever. It knows it otherwise only until it is removed.
type staleEngine struct {
	engine.Containers
	removals int
}

func (*staleEngine) List(context.Context, types.UID) ([]engine.Summary, error) {
	return []engine.Summary{{ID: "app0", State: engine.Exited}}, nil
}

func (e *staleEngine) Inspect(context.Context, string) (engine.Container, error) {
	if e.removals > 0 {
		return engine.Container{}, engine.ErrNotFound
	}
	return up("app", 0, exit(0)).Container, nil
}

func (e *staleEngine) Remove(context.Context, string) error {
	e.removals++
	return nil
}

func TestAContainerThatIsOnlyListedDoesNotHoldUpItsPod(t *testing.T) {
	containers := &staleEngine{}
	m := &Manager{Config: Config{
		Dir: t.TempDir(), LogDir: t.TempDir(), Clock: clock.RealClock{}, Containers: containers, Network: noAddresses{}, Objects: &refs.Cache{},
	}}
	w := m.newWorker(t.Context(), podOf("containers: [{name: app}]"))
	w.inbox.gone, w.Released = true, true
	for range 5 {
		if _, err := w.pass(t.Context()); err != nil {
			t.Fatal(err)
		}
		w.children.Wait()
	}
	if containers.removals != 1 || !w.Purged {
		t.Errorf("after %d removals the pod is purged: %t", containers.removals, w.Purged)
	}
}

func TestStepsOfAStartWaitForItsEndButOrdersDoNot(t *testing.T) {
	end := func(j *job, err error) { j.err = err; close(j.done) }
	for name, test := range map[string]struct {
		happen func(w *worker, wire, start *job)
		want   time.Duration
	}{
		"the engine has news":  {func(*worker, *job, *job) {}, lingerTime},
		"the sandbox is wired": {func(_ *worker, wire, _ *job) { end(wire, nil) }, lingerTime},
		"the sandbox fails":    {func(_ *worker, wire, _ *job) { end(wire, errNoSandbox) }, 0},
		"the start ends":       {func(_ *worker, _, start *job) { end(start, nil) }, 0},
		"the pod is gone":      {func(w *worker, _, _ *job) { w.inbox.gone = true }, 0},
		"the pod is evicted":   {func(w *worker, _, _ *job) { w.inbox.failure.Reason = reasonEvicted }, 0},
		"the pod is deleted": {func(w *worker, _, _ *job) {
			w.inbox.pod = w.pod.DeepCopy()
			w.inbox.pod.DeletionTimestamp = new(metav1.Now())
		}, 0},
		"the spec changes": {func(w *worker, _, _ *job) {
			w.inbox.pod = w.pod.DeepCopy()
			w.inbox.pod.Generation++
		}, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			m := &Manager{Config: Config{Dir: t.TempDir(), Clock: clock.RealClock{}, Objects: &refs.Cache{}}}
			w := m.newWorker(t.Context(), podOf("containers: [{name: app}]"))
			w.Pod = w.pod
			wire, start := &job{done: make(chan struct{})}, &job{done: make(chan struct{})}
			w.jobs[task{verb: wiring}], w.jobs[task{starting, "app"}] = wire, start
			began := time.Now()
			go func() {
				synctest.Wait()
				test.happen(w, wire, start)
				w.wakeUp.Raise()
			}()
			if w.linger(t.Context(), nil); time.Since(began) != test.want {
				t.Errorf("when %s the next pass is after %s, want %s", name, time.Since(began), test.want)
			}
		})
	}
}
