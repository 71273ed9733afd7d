package pods

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/podinfo"
	"wherry.dev/wherry/internal/wake"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/refs"
	"wherry.dev/wherry/nodeagent/volume"
)

const (
	apiTimeout = 10 * time.Second
	// settleTime is how long a pending pod's status waits for starts in flight, which mostly make it needless.
	settleTime = 500 * time.Millisecond
	// lingerTime is the same for the steps of those starts, once the status has said that they are under way.
	lingerTime = 2 * time.Second
)

// A worker runs one pod. Its own goroutine observes, decides and reports; whatever may take long is a job.
type worker struct {
	*Manager
	log     logr.Logger
	dir     podDir
	objects *refs.Reader
	volumes *volume.Set

	// Other goroutines reach the worker through these.
	wakeUp wake.Signal
	// engineNews says that the pod's containers may have changed. objectNews counts changes to what it refers to.
	engineNews atomic.Bool
	objectNews atomic.Int64
	view       atomic.Pointer[Pod]
	viewed     *promise[struct{}]
	inbox      inbox

	report
	// pod is the newest version seen of the object, and gone says that it has since left the API.
	pod       *corev1.Pod
	gone      bool
	instances map[string]*instance
	observed  bool
	record    sandboxRecord
	// pendingSandbox is what starts wait for while the sandbox is made.
	pendingSandbox sandboxPromise
	granted        map[string]corev1.ResourceRequirements
	jobs           map[task]*job
	failures       map[task]*failure
	pulls          map[string]*pull
	monitors       map[string]*monitor
	refresh        refreshState
	children       sync.WaitGroup
}

// An inbox holds the latest word from the manager.
type inbox struct {
	sync.Mutex
	pod  *corev1.Pod
	gone bool
	// failure and grace come from admission or eviction.
	failure verdict
	grace   time.Duration
}

func (m *Manager) newWorker(ctx context.Context, pod *corev1.Pod) *worker {
	w := &worker{
		Manager: m, log: klog.FromContext(ctx).WithValues("pod", klog.KObj(pod), "uid", pod.UID),
		dir: m.dirOf(pod.UID), wakeUp: wake.New(), viewed: newPromise[struct{}](),
		pod: pod, instances: recall(pod), granted: grantedInStatus(pod),
		jobs: map[task]*job{}, failures: map[task]*failure{}, pulls: map[string]*pull{}, monitors: map[string]*monitor{},
	}
	w.inbox.pod = pod
	w.objects = m.Objects.Reader(pod.Namespace, func() {
		w.objectNews.Add(1)
		w.wakeUp.Raise()
	})
	w.volumes = &volume.Set{Dir: w.dir.volumes(), Client: m.Client, Objects: w.objects, Allocatable: m.allocatable, SELinux: m.Features.SELinux}
	w.HostIP, w.StartTime, w.Features = m.NodeIP, m.Clock.Now(), m.Features
	w.PodIP, _ = netip.ParseAddr(pod.Status.PodIP)
	if pod.Spec.HostNetwork {
		w.PodIP = m.NodeIP
	}
	if pod.Status.StartTime != nil {
		w.StartTime = pod.Status.StartTime.Time
	}
	// An earlier agent may have died while it was stopping the pod for this reason.
	if pod.Status.Reason == reasonEvicted || pod.Status.Reason == reasonDeadline {
		w.Failure = verdict{pod.Status.Reason, pod.Status.Message}
	}
	w.engineNews.Store(true)
	w.view.Store(&Pod{Pod: pod})
	return w
}

func (w *worker) tell(change func(*inbox)) {
	w.inbox.Lock()
	change(&w.inbox)
	w.inbox.Unlock()
	w.wakeUp.Raise()
}

// run returns when nothing is left of the pod, or when the context ends, which stops none of it.
func (w *worker) run(ctx context.Context) {
	ctx, cancel := context.WithCancel(klog.NewContext(ctx, w.log))
	defer w.objects.Close()
	defer w.children.Wait()
	defer cancel()
	w.record = w.dir.readSandboxRecord()

	var trouble backOff
	for {
		recheckIn, err := w.pass(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case err != nil:
			if trouble.count == 0 {
				w.log.Error(err, "Cannot bring the pod up to date; retrying")
			}
			recheckIn = soonest(recheckIn, trouble.nextRetry())
		case w.gone && w.Purged && len(w.jobs) == 0 && w.retire(w):
			return
		default:
			trouble = backOff{}
		}
		var recheck <-chan time.Time
		if recheckIn > 0 {
			recheck = w.Clock.After(recheckIn)
		}
		select {
		case <-ctx.Done():
			return
		case <-w.wakeUp:
			w.linger(ctx, recheck)
		case <-recheck:
		}
	}
}

// linger puts off a pass while a pending pod is halfway through starting. Each step is news from the engine, and to
// look at it and report it would cost a busy host a good part of what the start does.
func (w *worker) linger(ctx context.Context, recheck <-chan time.Time) {
	var timeout <-chan time.Time
	for w.midStart() && !w.hasOrders() {
		if timeout == nil {
			timeout = w.Clock.After(lingerTime)
		}
		select {
		case <-w.wakeUp:
			continue
		case <-ctx.Done():
		case <-recheck:
		case <-timeout:
		}
		return
	}
}

// midStart reports whether a pending pod has starts in flight, and no job has ended but by wiring its sandbox.
func (w *worker) midStart() (found bool) {
	for t, j := range w.jobs {
		if j.ended() && (t.verb != wiring && t.verb != refreshing || j.err != nil) {
			return false
		}
		found = found || t.verb == starting
	}
	return found && w.phase() == corev1.PodPending
}

// hasOrders reports whether the pod is to end or its spec has changed.
func (w *worker) hasOrders() bool {
	w.inbox.Lock()
	defer w.inbox.Unlock()
	in := &w.inbox
	return in.gone || in.failure.Reason != "" || in.pod.DeletionTimestamp != nil || in.pod.Generation > w.pod.Generation
}

// pass observes, decides, acts and reports, once.
func (w *worker) pass(ctx context.Context) (recheckIn time.Duration, _ error) {
	w.readInbox()
	// Jobs are collected first, so that what is observed includes all that they did.
	w.reap()
	recheckIn = w.grantResize()
	// Waits count from before the first look at what is due, or what falls due during the pass would get no timer.
	began := w.Clock.Now()
	w.refreshVolumes(ctx)
	if w.engineNews.Swap(false) {
		if err := w.observe(ctx); err != nil {
			w.engineNews.Store(true)
			return recheckIn, err
		}
	}
	now := w.Clock.Now()
	recheckIn = soonest(recheckIn, w.judge(now))
	w.tendMonitors(ctx)

	w.Busy = w.inFlight()
	p := decide(w.world, now)
	started := w.act(ctx, p)
	w.Busy = w.inFlight()
	recheckIn = soonest(soonest(recheckIn, p.RecheckIn), w.nextRetry(began))

	if len(started) > 0 && w.phase() == corev1.PodPending && w.settle(ctx, started) {
		return recheckIn, nil
	}
	return recheckIn, w.publish(ctx, now)
}

func (w *worker) readInbox() {
	w.inbox.Lock()
	defer w.inbox.Unlock()
	// The cache may lag the worker's own write.
	if order, err := resourceversion.CompareResourceVersion(w.inbox.pod.ResourceVersion, w.pod.ResourceVersion); err != nil || order > 0 {
		w.accept(w.inbox.pod)
	}
	w.gone = w.inbox.gone
	if w.inbox.failure.Reason != "" && !w.ending() {
		w.fail(w.inbox.failure, w.inbox.grace)
	}
}

func (w *worker) accept(pod *corev1.Pod) {
	if pod.Generation != w.pod.Generation {
		// A new spec deserves a new try at once, such as after a mistyped image was mended.
		maps.DeleteFunc(w.failures, func(t task, _ *failure) bool { return t.verb == starting || t.verb == resizing })
	}
	if pod.Generation != w.pod.Generation || !maps.Equal(pod.Labels, w.pod.Labels) || !maps.Equal(pod.Annotations, w.pod.Annotations) {
		w.refresh.current = false
	}
	w.pod = pod
}

func (w *worker) fail(why verdict, grace time.Duration) {
	w.Failure = why
	w.Events.Event(w.pod, corev1.EventTypeWarning, why.Reason, why.Message)
	w.stopWithin(grace)
}

// stopWithin counts by this host's clock, which may differ from the server's. A deadline only ever comes nearer.
func (w *worker) stopWithin(grace time.Duration) {
	if by := w.Clock.Now().Add(grace); !w.ending() || by.Before(w.StopBy) {
		w.StopBy = by
	}
}

// judge decides whether the pod is to end, and returns the time left to its active deadline.
func (w *worker) judge(now time.Time) (left time.Duration) {
	deleted := w.pod.DeletionTimestamp != nil
	w.Purge = w.gone || deleted && podinfo.Ended(w.pod)
	if w.gone || deleted || podinfo.Ended(w.pod) || w.Failure.Reason != "" || w.over() {
		w.stopWithin(podspec.Grace(w.pod))
	}
	if seconds := w.pod.Spec.ActiveDeadlineSeconds; seconds != nil && !w.ending() {
		if left = w.StartTime.Add(podspec.Seconds(*seconds)).Sub(now); left <= 0 {
			w.fail(verdict{reasonDeadline, "Pod was active on the node longer than the specified deadline"}, podspec.Grace(w.pod))
		}
	}
	return max(left, 0)
}

// settle reports whether the jobs ended in time, in which case they have asked for another pass.
func (w *worker) settle(ctx context.Context, jobs []*job) bool {
	timeout := w.Clock.After(settleTime)
	for _, j := range jobs {
		select {
		case <-j.done:
		case <-timeout:
			return false
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// publish shows the pod's state to the rest of the agent, and to the API if it has changed.
func (w *worker) publish(ctx context.Context, now time.Time) error {
	w.Waiting, w.ResizeError = w.excuses()
	pod := *w.pod
	pod.Status = w.status(now)
	pod.Status = *pod.Status.DeepCopy() // It points into instances, which change.
	w.view.Store(w.snapshot(&pod))
	w.viewed.keep(struct{}{}, nil)
	if w.gone || equality.Semantic.DeepEqual(pod.Status, w.pod.Status) {
		return nil
	}
	w.announceBackOffs(&pod)

	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	stored, err := w.Client.Pods(pod.Namespace).UpdateStatus(ctx, pod.DeepCopy(), metav1.UpdateOptions{})
	switch {
	case err == nil:
		stored.ManagedFields = nil
		w.accept(stored)
	case !apierrors.IsConflict(err) && !apierrors.IsNotFound(err): // After those, the watch brings the news.
		return fmt.Errorf("reporting status: %w", err)
	}
	return nil
}

// announceBackOffs sends an Event for each container that has just begun to wait after a crash.
func (w *worker) announceBackOffs(next *corev1.Pod) {
	backingOff := func(pod *corev1.Pod, name string) (bool, int32) {
		cs := StatusOf(pod, name)
		return cs.State.Waiting != nil && cs.State.Waiting.Reason == reasonCrashLoop, cs.RestartCount
	}
	for c := range podspec.Containers(next) {
		was, before := backingOff(w.pod, c.Name)
		if is, count := backingOff(next, c.Name); is && (!was || count != before) {
			w.Events.Eventf(c.Reference(next), corev1.EventTypeWarning, "BackOff", "Back-off restarting failed container %s", c.Name)
		}
	}
}

// refreshState says whether the pod's projected volumes are as they should be.
type refreshState struct {
	current bool
	news    int64
	renewAt time.Time
}

// refreshVolumes does not depend on the engine, so tokens are renewed even while that is down.
func (w *worker) refreshVolumes(ctx context.Context) {
	r, news, pod := &w.refresh, w.objectNews.Load(), w.Pod
	due := !r.current || r.news != news || !r.renewAt.IsZero() && !w.Clock.Now().Before(r.renewAt)
	if !due || len(w.instances) == 0 || w.ended() || podinfo.Ended(w.pod) || w.gone {
		return
	}
	var renewAt time.Time
	if w.spawn(ctx, task{verb: refreshing}, func(ctx context.Context) (err error) {
		renewAt, err = w.volumes.Refresh(ctx, pod)
		return mountTrouble(pod, err)
	}, func(err error) {
		r.current, r.renewAt = r.current && err == nil, renewAt
	}) != nil {
		*r = refreshState{current: true, news: news}
	}
}

var errSuperseded = errors.New("superseded")
