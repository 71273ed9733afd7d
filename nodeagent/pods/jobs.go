package pods

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"

	"wherry.dev/wherry/nodeagent/images"
	"wherry.dev/wherry/nodeagent/podspec"
)

const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
	// A trouble that lasts is told again this often, since Events expire.
	retellAfter = 5 * time.Minute
	// longestNap bounds a wait for a time of the wall clock, which timers do not follow while the host sleeps.
	longestNap = 5 * time.Minute
)

type verb string

const (
	wiring     verb = "wiring"
	starting   verb = "starting"
	stopping   verb = "stopping"
	resizing   verb = "resizing"
	resuming   verb = "resuming"
	removing   verb = "removing"
	refreshing verb = "refreshing"
	releasing  verb = "releasing"
	purging    verb = "purging"
)

// A task names a job, of which only one runs at a time. Its subject is a container's name for a start, else an id.
type task struct {
	verb    verb
	subject string
}

// A job is a step that runs beside its worker. It shares no state with it: it is given values, and what it
// learns is taken in by finish, on the worker's goroutine.
type job struct {
	cancel context.CancelCauseFunc
	done   chan struct{}
	finish func(error)
	err    error
	// cancelled says that the worker ended it, so that its error is no failure.
	cancelled bool
	// news is the count of changes to the pod's objects when it began.
	news int64
	// by is the deadline of a stop, and image is the image of a start.
	by    time.Time
	image string
}

func (j *job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

// A trouble is an error that the pod's owner should hear of.
type trouble struct {
	error
	about runtime.Object
	// event is the reason of an Event, and waiting is that of a container's status. Either may be empty.
	event, waiting string
	// fleeting troubles often pass by themselves, and are told only if they recur.
	fleeting bool
}

func (t *trouble) Unwrap() error { return t.error }

func mountTrouble(pod *corev1.Pod, err error) error {
	if err == nil {
		return nil
	}
	return &trouble{error: err, about: pod, event: "FailedMount", fleeting: true}
}

type backOff struct{ count int }

func (b *backOff) next(first, last time.Duration) time.Duration {
	b.count++
	return min(first<<min(b.count-1, 16), last)
}

// nextRetry is jittered, since the loss of a server fails all pods at once.
func (b *backOff) nextRetry() time.Duration {
	return wait.Jitter(b.next(firstRetry, lastRetry)*3/4, 1.0/3)
}

// A failure holds a task back until it is time to retry, or until an object that the pod refers to changes.
type failure struct {
	backOff
	err     error
	retryAt time.Time
	news    int64
	told    string
	toldAt  time.Time
}

func (w *worker) blocked(t task) bool {
	f := w.failures[t]
	return w.jobs[t] != nil || f != nil && w.Clock.Now().Before(f.retryAt) && f.news == w.objectNews.Load()
}

// spawn starts a job, or returns nil if the task is in flight or waits to be retried.
func (w *worker) spawn(ctx context.Context, t task, run func(context.Context) error, finish func(error)) *job {
	if w.blocked(t) {
		return nil
	}
	w.log.V(2).Info("Starting a job", "verb", t.verb, "subject", t.subject)
	ctx, cancel := context.WithCancelCause(ctx)
	j := &job{cancel: cancel, done: make(chan struct{}), finish: finish, news: w.objectNews.Load()}
	w.jobs[t] = j
	w.children.Go(func() {
		j.err = run(ctx)
		j.cancelled = errors.Is(context.Cause(ctx), errSuperseded)
		cancel(nil)
		close(j.done)
		w.wakeUp.Raise()
	})
	return j
}

func (w *worker) reap() {
	for t, j := range w.jobs {
		if !j.ended() {
			continue
		}
		delete(w.jobs, t)
		if t.verb != refreshing && t.verb != releasing && t.verb != purging {
			w.engineNews.Store(true)
		}
		if j.finish != nil {
			j.finish(j.err)
		}
		if j.err == nil || j.cancelled {
			delete(w.failures, t)
		} else {
			w.noteFailure(t, j)
		}
	}
}

func (w *worker) noteFailure(t task, j *job) {
	f, now := w.failures[t], w.Clock.Now()
	if f == nil {
		f = &failure{}
		w.failures[t] = f
	}
	f.err, f.news, f.retryAt = j.err, j.news, now.Add(f.nextRetry())
	trouble, ok := errors.AsType[*trouble](j.err)
	if ok && trouble.waiting == images.ReasonPullFailed {
		f.retryAt = now.Add(pullErrorShown)
	}
	if message := j.err.Error(); (message != f.told || now.Sub(f.toldAt) > retellAfter) && (f.count > 2 || ok && !trouble.fleeting) {
		f.told, f.toldAt = message, now
		if !ok {
			w.log.Error(j.err, "A step keeps failing; retrying", "verb", t.verb, "subject", t.subject)
		} else if trouble.event != "" {
			w.Events.Event(trouble.about, corev1.EventTypeWarning, trouble.event, message)
		}
	}
}

// moot reports whether a task's aim has been met by other means, as when only the engine's reply was lost.
func (w *worker) moot(t task) bool {
	if t.verb == starting {
		i := w.latest(t.subject)
		return i.running() && i.Hooked
	}
	i := w.instances[t.subject]
	return t.subject != "" && (i == nil || i.Gone)
}

// excuses returns why containers wait, and why a resize does.
func (w *worker) excuses() (waiting map[string]verdict, resize string) {
	waiting = map[string]verdict{}
	for c := range podspec.Containers(w.Pod) {
		if f := w.failures[task{verb: wiring}]; f != nil {
			waiting[c.Name] = verdict{Message: f.err.Error()}
		} else if f := w.failures[task{starting, c.Name}]; f != nil {
			why := verdict{Message: f.err.Error()}
			if t, ok := errors.AsType[*trouble](f.err); ok {
				why.Reason = t.waiting
			}
			waiting[c.Name] = why
		}
		if i := w.latest(c.Name); i != nil && w.failures[task{resizing, i.ID}] != nil {
			resize = w.failures[task{resizing, i.ID}].err.Error()
		}
	}
	return waiting, resize
}

func (w *worker) nextRetry(now time.Time) (in time.Duration) {
	for _, f := range w.failures {
		in = soonest(in, max(f.retryAt.Sub(now), 0))
	}
	if renewAt := w.refresh.renewAt; renewAt.After(now) && !w.ended() {
		in = soonest(in, min(renewAt.Sub(now), longestNap))
	}
	return in
}

func (w *worker) inFlight() map[task]bool {
	busy := make(map[task]bool, len(w.jobs))
	for t := range w.jobs {
		busy[t] = true
	}
	return busy
}

// act sets the plan going, and returns the starts that it began.
func (w *worker) act(ctx context.Context, p plan) []*job {
	w.supersede()
	if p.Sandbox {
		w.wire(ctx)
	}
	var started []*job
	for _, s := range p.Start {
		if j := w.start(ctx, s, started); j != nil {
			started = append(started, j)
		}
	}
	for _, s := range p.Stop {
		w.stop(ctx, s)
	}
	for _, id := range p.Resize {
		w.resize(ctx, w.instances[id])
	}
	for _, id := range p.Resume {
		w.spawn(ctx, task{resuming, id}, func(ctx context.Context) error { return w.Containers.Resume(ctx, id) }, nil)
	}
	for _, id := range p.Remove {
		w.remove(ctx, w.instances[id])
	}
	if p.Release {
		w.release(ctx)
	}
	if p.Purge {
		w.purge(ctx)
	}
	return started
}

// supersede cancels the jobs that the pod has outgrown.
func (w *worker) supersede() {
	for t, j := range w.jobs {
		obsolete := false
		switch t.verb {
		case wiring:
			obsolete = w.ending()
		case refreshing:
			obsolete = w.ended()
		case starting:
			c, _ := podspec.Find(w.Pod, t.subject)
			obsolete = w.ending() || c.Image != j.image || !w.sandboxInSight()
		}
		if obsolete {
			j.cancel(errSuperseded)
		}
	}
}

// A promise is a value that one job makes and others wait for.
type promise[T any] struct {
	done  chan struct{}
	value T
	err   error
}

func newPromise[T any]() *promise[T] { return &promise[T]{done: make(chan struct{})} }

// keep has effect only the first time. Only the promise's maker may call it.
func (p *promise[T]) keep(value T, err error) *promise[T] {
	select {
	case <-p.done:
	default:
		p.value, p.err = value, err
		close(p.done)
	}
	return p
}

func (p *promise[T]) wait(ctx context.Context) (value T, _ error) {
	select {
	case <-p.done:
		return p.value, p.err
	case <-ctx.Done():
		return value, ctx.Err()
	}
}
