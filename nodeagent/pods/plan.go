package pods

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
)

// A plan is the next moves toward the spec. The zero plan means that there is nothing to do.
// It may repeat moves that are in flight or that wait to be retried.
type plan struct {
	// Sandbox asks for the sandbox to be wired, and first made if there is none.
	Sandbox bool
	// Start is in the order of starting.
	Start []start
	Stop  []stop
	// Resize, Resume and Remove hold ids.
	Resize, Resume, Remove []string
	// Release frees the pod's address and volumes. Purge removes its last traces and lets the Pod go.
	Release, Purge bool
	RecheckIn      time.Duration
}

type start struct {
	Name             string
	Attempt, Crashes int32
	// ID is set if an interrupted start got as far as making the container.
	ID string
	// HookOnly says that it got as far as running it.
	HookOnly bool
}

type stop struct {
	ID  string
	By  time.Time
	Why string
	// HookOnly runs the preStop hook of a sidecar whose turn has not come.
	HookOnly bool
	// Replace restarts the container whatever its policy.
	Replace bool
}

// decide plans from the world as it is, so it can take over after any step of an earlier plan.
func decide(w world, now time.Time) plan {
	var p plan
	for _, i := range w.Instances {
		if i.Paused {
			p.Resume = append(p.Resume, i.ID)
		}
		if w.disposable(i) {
			p.Remove = append(p.Remove, i.ID)
		}
		// Someone started an old attempt by hand, or the pod was deleted while no agent ran.
		if _, known := podspec.Find(w.Pod, i.Name); i.running() && !i.IsSandbox() && (!known || i != w.latest(i.Name)) {
			p.Stop = append(p.Stop, stop{ID: i.ID, By: now})
		}
	}
	if w.ending() {
		p.end(w)
	} else {
		p.run(w, now)
	}
	return p
}

// disposable reports whether an instance has no more use. The attempt before the latest is kept for its log.
func (w world) disposable(i *instance) bool {
	switch {
	case i.Gone:
		return false
	case i.IsSandbox():
		return !w.busyWith(wiring) && !w.anyRunning() && (i != w.sandbox() || w.ended())
	case i.running() || w.Busy[task{starting, i.Name}]:
		return false
	case i.State == engine.Created:
		c, known := podspec.Find(w.Pod, i.Name)
		latest := w.latest(i.Name)
		return w.ending() || !known || !w.inSandbox(i) || i.Image != c.Image || latest != nil && latest.Attempt >= i.Attempt
	}
	history := w.history(i.Name)
	// An eviction frees no disk until the containers go, with their writable layers and logs.
	return (w.Purge || w.evicted()) && w.ended() || slices.Index(history, i) < len(history)-2
}

func (p *plan) run(w world, now time.Time) {
	sandbox := w.sandbox()
	// A sandbox that is lost takes the pod's network with it, so what ran in it stops before a new one is made.
	vacant := sandbox == nil && !w.anyRunning() && !w.busyWith(starting) && !slices.ContainsFunc(w.Instances, (*instance).IsSandbox)
	p.Sandbox = vacant || sandbox != nil && sandbox.ID != w.Wired

	n, gate := -1, w.gate()
	for c := range podspec.Containers(w.Pod) {
		n++
		switch i := w.latest(c.Name); {
		case i.running():
			p.tend(w, c, i, now)
		case sandbox == nil && !vacant:
		case c.Role == podspec.Init && n == gate, c.Role == podspec.Sidecar && n <= gate,
			c.Role == podspec.Main && gate == len(w.Pod.Spec.InitContainers), c.Role == podspec.Ephemeral:
			p.startIfDue(w, c, i, now)
		}
	}
}

// startIfDue plans a container that does not run and whose turn has come.
func (p *plan) startIfDue(w world, c podspec.Container, latest *instance, now time.Time) {
	s := start{Name: c.Name}
	if latest != nil {
		// An init container that succeeded has its turn again only in a new sandbox.
		if !w.restarts(c, latest) && (c.Role != podspec.Init || latest.ExitCode != 0) {
			return
		}
		if left := backOffLeft(c, latest, now); left > 0 {
			p.RecheckIn = soonest(p.RecheckIn, left)
			return
		}
		s.Attempt = latest.Attempt + 1
		_, s.Crashes = crashDelay(c, latest)
	}
	for _, i := range w.Instances {
		if i.Name == c.Name && i.State == engine.Created && i.Attempt == s.Attempt {
			if w.disposable(i) {
				return // It holds the name.
			}
			s.ID = i.ID
		}
	}
	p.Start = append(p.Start, s)
}

// tend plans a container that runs.
func (p *plan) tend(w world, c podspec.Container, i *instance, now time.Time) {
	s := stop{ID: i.ID, By: now.Add(podspec.Grace(w.Pod))}
	resized, restart := resizeOf(c, i.Applied)
	switch {
	case !w.inSandbox(i):
		s.Why = fmt.Sprintf("The pod's sandbox was lost, so container %s will be stopped", c.Name)
	case i.Image != c.Image:
		s.Why, s.Replace = fmt.Sprintf("Container %s definition changed, will be restarted", c.Name), true
	case restart:
		s.Why, s.Replace = fmt.Sprintf("Container %s resize requires restart", c.Name), true
	case i.HookFailed:
		s.Why = "FailedPostStartHook"
	case i.Failed != "":
		s.Why = fmt.Sprintf("Container %s failed %s probe, will be restarted", c.Name, lower(i.Failed))
		if w.policy(c) == corev1.RestartPolicyNever {
			s.Why = fmt.Sprintf("Container %s failed %s probe, will be stopped", c.Name, lower(i.Failed))
		}
		if grace := i.Failed.Of(c.Container).TerminationGracePeriodSeconds; grace != nil {
			s.By = now.Add(podspec.Seconds(*grace))
		}
	case !i.Hooked:
		p.Start = append(p.Start, start{Name: c.Name, Attempt: i.Attempt, ID: i.ID, HookOnly: true})
	case resized:
		p.Resize = append(p.Resize, i.ID)
	}
	if s.Why != "" {
		p.Stop = append(p.Stop, s)
	}
}

// resizeOf reports whether a container runs with other resources than it should, and whether mending that restarts it.
func resizeOf(c podspec.Container, applied corev1.ResourceRequirements) (resized, restart bool) {
	for _, policy := range c.ResizePolicy {
		name := policy.ResourceName
		same := c.Resources.Requests[name].Equal(applied.Requests[name]) && c.Resources.Limits[name].Equal(applied.Limits[name])
		restart = restart || !same && policy.RestartPolicy == corev1.RestartContainer
	}
	return !equality.Semantic.DeepEqual(c.Resources, applied), restart
}

// end stops the other containers first and then the sidecars, from the last to the first.
func (p *plan) end(w world) {
	containers := slices.Collect(podspec.Containers(w.Pod))
	held := slices.ContainsFunc(containers, func(c podspec.Container) bool {
		return c.Role != podspec.Sidecar && w.latest(c.Name).running()
	})
	for _, c := range slices.Backward(containers) {
		i := w.latest(c.Name)
		if !i.running() {
			continue
		}
		s := stop{ID: i.ID, By: w.StopBy, Why: "Stopping container " + c.Name}
		if c.Role == podspec.Sidecar {
			s.HookOnly, held = held, true
		}
		if !s.HookOnly || c.Hooks().PreStop != nil && !i.Drained {
			p.Stop = append(p.Stop, s)
		}
	}
	if w.ended() && !w.busyWith(wiring, refreshing) {
		p.Release = !w.Released
		p.Purge = w.Purge && w.Released && !w.Purged && !slices.ContainsFunc(w.Instances, func(i *instance) bool { return !i.Gone })
	}
}

// soonest returns the shorter of two waits, where zero is none.
func soonest(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

func lower[S ~string](s S) string { return strings.ToLower(string(s)) }
