package pods

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

type monitor struct {
	*probe.Monitor
	stop context.CancelFunc
}

func (m *Manager) target(pod *corev1.Pod, c podspec.Container, id string, sandbox wiredSandbox) probe.Target {
	return probe.Target{
		Container: c.Container, Addr: sandbox.addr, NetNS: podspec.NetNS(pod, sandbox.Container),
		Exec: func(ctx context.Context, command engine.Command) error { return m.Streams.Exec(ctx, id, command) },
	}
}

// tendMonitors takes in the verdicts of probes, and keeps a monitor on each running container that has any.
func (w *worker) tendMonitors(ctx context.Context) {
	for id, m := range w.monitors {
		i := w.instances[id]
		if !i.running() || !w.inSandbox(i) {
			m.stop()
			delete(w.monitors, id)
			continue
		}
		i.Health = m.Health()
		if w.ending() {
			i.Failed = "" // It is being stopped anyway, and its exit is not the probe's doing.
		}
	}
	for c := range podspec.Containers(w.Pod) {
		i, pod := w.latest(c.Name), w.Pod
		probed := c.StartupProbe != nil || c.LivenessProbe != nil || c.ReadinessProbe != nil
		if !probed || !i.running() || !i.Hooked || !w.inSandbox(i) || i.Sandbox != w.Wired || w.monitors[i.ID] != nil {
			continue
		}
		ctx, stop := context.WithCancel(ctx)
		m := &probe.Monitor{
			Container: c.Container, StartedAt: i.StartedAt, Changed: w.wakeUp.Raise,
			Check: w.target(pod, c, i.ID, wiredSandbox{w.sandbox().Container, w.PodIP}).Check,
			Failure: func(kind probe.Kind, err error) {
				w.Events.Eventf(c.Reference(pod), corev1.EventTypeWarning, "Unhealthy", "%s probe failed: %v", kind, err)
			},
		}
		m.Assume(i.Health)
		w.monitors[i.ID] = &monitor{m, stop}
		w.children.Go(func() { m.Run(ctx) })
	}
}
