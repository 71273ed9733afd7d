package probe

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/podspec"
)

// firstEagerTry is the pause before the first of the extra tries that a starting container is given.
const firstEagerTry = 100 * time.Millisecond

// Kind is a kind of probe, spelled as in Events.
type Kind string

// The kinds of probe.
const (
	Startup   Kind = "Startup"
	Liveness  Kind = "Liveness"
	Readiness Kind = "Readiness"
)

// Of returns a container's probe of this kind, or nil.
func (k Kind) Of(c *corev1.Container) *corev1.Probe {
	switch k {
	case Startup:
		return c.StartupProbe
	case Liveness:
		return c.LivenessProbe
	case Readiness:
		return c.ReadinessProbe
	}
	return nil
}

// Health is what the probes of a running container have shown.
type Health struct {
	Started, Ready bool
	// Failed is the kind of probe for which the container must be stopped, if any.
	Failed Kind
}

// A Monitor probes one running container.
type Monitor struct {
	Container *corev1.Container
	StartedAt time.Time
	Check     func(context.Context, *corev1.Probe) error
	// Changed is called when Health has changed, and Failure for each failure that counts. Neither may block.
	Changed func()
	Failure func(Kind, error)

	// began is when Run was called.
	began time.Time

	mu     sync.Mutex
	health Health
}

// Assume sets the health from which Run starts. For an adopted container that is the last one reported, so that
// a restart of the agent takes no pod out of service.
func (m *Monitor) Assume(h Health) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.health = h
}

// Health returns the present verdict.
func (m *Monitor) Health() Health {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.health
}

func (m *Monitor) update(change func(*Health)) {
	m.mu.Lock()
	before := m.health
	change(&m.health)
	changed := m.health != before
	m.mu.Unlock()
	if changed {
		m.Changed()
	}
}

// Run probes until the context ends.
func (m *Monitor) Run(ctx context.Context) {
	m.began = time.Now()
	if !m.Health().Started && m.Container.StartupProbe != nil {
		m.repeat(ctx, Startup, true, func(passed bool) bool {
			m.update(func(h *Health) {
				if h.Started = passed; !passed {
					h.Failed = Startup
				}
			})
			return false
		})
	}
	if !m.Health().Started {
		return
	}
	var probes sync.WaitGroup
	defer probes.Wait()
	if m.Container.LivenessProbe != nil {
		probes.Go(func() {
			m.repeat(ctx, Liveness, false, func(passed bool) bool {
				if !passed {
					m.update(func(h *Health) { h.Failed = Liveness })
				}
				return passed
			})
		})
	}
	if m.Container.ReadinessProbe != nil {
		m.repeat(ctx, Readiness, !m.Health().Ready, func(passed bool) bool {
			m.update(func(h *Health) { h.Ready = passed })
			return true
		})
	}
}

// repeat runs a probe every period, and passes on each result that reaches its threshold until told to stop.
//
// An eager probe is also tried at short, growing intervals until it first passes, since most containers are up
// long before a period ends. Only a success counts in those tries, so no container has less time than its spec grants.
func (m *Monitor) repeat(ctx context.Context, kind Kind, eager bool, verdict func(passed bool) (more bool)) {
	p := kind.Of(m.Container)
	period := podspec.Seconds(max(p.PeriodSeconds, 1))
	// The start is restated by the monotonic clock, and is not in the future even if the wall clock stepped back.
	start := time.Now().Add(-max(time.Since(m.StartedAt), 0))
	eagerFrom := start.Add(podspec.Seconds(p.InitialDelaySeconds))
	next := eagerFrom
	if kind != Readiness && p.InitialDelaySeconds == 0 {
		// A try at the very instant of the start would fail, and might be the only one allowed.
		next = start.Add(period)
	}
	if late := m.began.Sub(next); late > period {
		// An adopted container keeps its own phase. Otherwise all would be probed together after a restart of the agent, for good.
		next = m.began.Add(period - late%period)
	}
	eager = eager && p.SuccessThreshold <= 1

	var passes, failures int32
	for pause := firstEagerTry; ; {
		wait := time.Until(next)
		extra := eager && pause < wait && !time.Now().Before(eagerFrom)
		if extra {
			wait, pause = pause, pause*3/2
		}
		if !sleep(ctx, wait) {
			return
		}
		tried := time.Now()
		err := m.Check(ctx, p)
		if ctx.Err() != nil {
			return
		}
		if !extra {
			// A little lateness must not add up, or probes that once shared a wake-up would never part.
			if tried.Sub(next) > period/4 {
				next = tried
			}
			next = next.Add(period)
		}
		switch {
		case err == nil:
			eager = false
			if passes, failures = passes+1, 0; passes >= p.SuccessThreshold && !verdict(true) {
				return
			}
		case extra || errors.Is(err, ErrUnknown):
		default:
			// A container is not expected to be ready at the very instant of its start.
			if kind != Readiness || time.Since(m.StartedAt) >= time.Second {
				m.Failure(kind, err)
			}
			if passes, failures = 0, failures+1; failures >= p.FailureThreshold && !verdict(false) {
				return
			}
		}
	}
}
