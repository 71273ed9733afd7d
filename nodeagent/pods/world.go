package pods

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

const (
	firstCrashDelay = 10 * time.Second
	lastCrashDelay  = 5 * time.Minute
	// A container that ran this long starts with a clean record.
	forgiveAfter = 10 * time.Minute
)

// An instance is a container or sandbox of the engine, with what the agent knows of it besides.
type instance struct {
	engine.Container
	probe.Health

	// Gone says that the engine no longer has it. It is remembered so that it does not run again.
	Gone bool
	// Hooked says that its postStart hook has returned, if it has one. Drained says that its preStop hook was begun.
	Hooked, Drained bool
	HookFailed      bool
	// Replaced says that it was stopped for a change in its spec.
	Replaced bool
	// Interrupted says that it went down with the host, through no fault of its own.
	Interrupted bool
	// Restarted says that a sandbox was restarted behind the agent's back, and so has lost its namespaces.
	Restarted bool
	// Applied is the resources that it runs with.
	Applied corev1.ResourceRequirements
	// User is whom it ran as when it was first seen.
	User *corev1.ContainerUser
	// Message is its termination message.
	Message string
}

func (i *instance) running() bool { return i != nil && i.State == engine.Running }
func (i *instance) exited() bool  { return i != nil && i.State == engine.Exited }

// A world is all that is known of one pod at one moment.
type world struct {
	// Pod has the resources that the node has granted, which lag the spec while a resize waits.
	Pod *corev1.Pod
	// Instances is in order of attempt.
	Instances []*instance
	// Wired is the id of the sandbox whose network is known to be set up.
	Wired string
	// Busy holds the jobs in flight.
	Busy map[task]bool
	// StopBy is set once the pod is to end, and is when its grace period does.
	StopBy time.Time
	// Purge says that the pod is deleted and that no one waits for its last status.
	Purge bool
	// Released and Purged say that those steps are done.
	Released, Purged bool
}

func (w world) ending() bool { return !w.StopBy.IsZero() }

// sandbox returns the sandbox that containers may join, or nil.
func (w world) sandbox() *instance {
	for _, i := range w.Instances {
		if i.IsSandbox() && i.running() && !i.Restarted {
			return i
		}
	}
	return nil
}

func (w world) inSandbox(i *instance) bool {
	sandbox := w.sandbox()
	return i != nil && sandbox != nil && i.Sandbox == sandbox.ID
}

// history returns the attempts at a container that were started, oldest first.
func (w world) history(name string) []*instance {
	var attempts []*instance
	for _, i := range w.Instances {
		if i.Name == name && i.State != engine.Created {
			attempts = append(attempts, i)
		}
	}
	return attempts
}

// latest returns the last attempt at a container that was started, or nil.
func (w world) latest(name string) *instance { return last(w.history(name)) }

func last(attempts []*instance) *instance {
	if len(attempts) == 0 {
		return nil
	}
	return attempts[len(attempts)-1]
}

func (w world) anyRunning() bool {
	return slices.ContainsFunc(w.Instances, func(i *instance) bool { return !i.IsSandbox() && i.running() })
}

func (w world) anyRan() bool {
	return slices.ContainsFunc(w.Instances, func(i *instance) bool { return !i.IsSandbox() && i.State != engine.Created })
}

// evicted reports whether the API shows the pod as evicted, and so holds the last status of its containers.
func (w world) evicted() bool { return podinfo.Ended(w.Pod) && w.Pod.Status.Reason == reasonEvicted }

func (w world) busyWith(verbs ...verb) bool {
	for t := range w.Busy {
		if slices.Contains(verbs, t.verb) {
			return true
		}
	}
	return false
}

func (w world) policy(c podspec.Container) corev1.RestartPolicy {
	if c.Role == podspec.Ephemeral {
		return corev1.RestartPolicyNever
	}
	return corev1.RestartPolicy(ptr.Deref(c.RestartPolicy, corev1.ContainerRestartPolicy(w.Pod.Spec.RestartPolicy)))
}

// restarts says whether a container is to run again after this attempt, which has exited.
func (w world) restarts(c podspec.Container, i *instance) bool {
	if i.Replaced {
		return true
	}
	for _, rule := range c.RestartPolicyRules {
		codes := rule.ExitCodes
		if codes != nil && slices.Contains(codes.Values, i.ExitCode) == (codes.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	failed := i.ExitCode != 0 || i.Failed != "" || i.HookFailed
	switch policy := w.policy(c); {
	case policy == corev1.RestartPolicyNever:
		return false
	case policy == corev1.RestartPolicyOnFailure, c.Role == podspec.Init:
		return failed
	}
	return true
}

// crashDelay returns the pause before the attempt after this one, and the count of crashes which that one inherits.
// The first restart is prompt.
func crashDelay(c podspec.Container, i *instance) (time.Duration, int32) {
	switch {
	case i.Replaced || i.Interrupted || i.Image != c.Image || c.Role == podspec.Init && i.ExitCode == 0 && len(c.RestartPolicyRules) == 0:
		return 0, 0
	case i.Crashes == 0 || i.FinishedAt.Sub(i.StartedAt) >= forgiveAfter:
		return 0, 1
	}
	return min(firstCrashDelay<<min(i.Crashes-1, 10), lastCrashDelay), i.Crashes + 1
}

// backOffLeft is zero or less once a container may restart. If the clock stepped back, that is at once.
func backOffLeft(c podspec.Container, i *instance, now time.Time) time.Duration {
	if delay, _ := crashDelay(c, i); !i.FinishedAt.After(now) {
		return i.FinishedAt.Add(delay).Sub(now)
	}
	return 0
}

// gate returns the index of the init container that holds up those after it, or their count if none does.
func (w world) gate() int {
	containers, inits := slices.Collect(podspec.Containers(w.Pod)), len(w.Pod.Spec.InitContainers)
	// A container that has run in this sandbox shows that all before it had passed.
	reached := 0
	for n, c := range containers {
		if c.Role != podspec.Ephemeral && w.inSandbox(w.latest(c.Name)) {
			reached = min(n, inits)
		}
	}
	for n := reached; n < inits; n++ {
		c, i := containers[n], w.latest(containers[n].Name)
		passed := i.running() && w.inSandbox(i) && i.Hooked && i.Started
		if c.Role == podspec.Init {
			// A new sandbox is initialized anew, except by what must run only once.
			passed = i.exited() && i.ExitCode == 0 && !w.restarts(c, i) && (w.inSandbox(i) || w.policy(c) == corev1.RestartPolicyNever)
		}
		if !passed {
			return n
		}
	}
	return inits
}

// over reports whether the pod has run its course: an init container failed for good, or each main one is done.
func (w world) over() bool {
	done := true
	for c := range podspec.Containers(w.Pod) {
		i := w.latest(c.Name)
		final := i.exited() && !w.restarts(c, i)
		if c.Role == podspec.Init && final && i.ExitCode != 0 {
			return true
		}
		done = done && (c.Role != podspec.Main || final)
	}
	return done
}

// ended reports whether the pod is to end and nothing of it runs or is about to.
func (w world) ended() bool { return w.ending() && !w.anyRunning() && !w.busyWith(starting) }
