package compose

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/internal/podinfo"
)

// mostRestarts is how often a service may crash while it starts, which takes about half a minute. Many do until
// their database is up.
const mostRestarts = 3

// steadyAfter is how long a container without a health check must run. Even one that exits at once is briefly Ready.
const steadyAfter = time.Second

// A stage is how far a service has come.
type stage int

const (
	pending stage = iota
	started
	ready
	finished
)

var stageOfCondition = map[string]stage{types.ServiceConditionStarted: started, types.ServiceConditionHealthy: ready, types.ServiceConditionCompletedSuccessfully: finished}

// A launch is a service that is being started.
type launch struct {
	*workload
	// applied is closed once the object is stored, as version.
	applied chan struct{}
	version string
	// ends is set once the service has been seen to succeed and start again.
	ends atomic.Bool
}

var errEnds = errors.New(`it ends by itself, and would be started again each time: give it restart: "no"`)

// startAll starts each service as soon as its depends_on allow.
func (r *run) startAll(ctx context.Context) error {
	launches := map[string]*launch{}
	for _, w := range r.stack.workloads {
		launches[w.service.Name] = &launch{workload: w, applied: make(chan struct{})}
	}
	group, starting := errgroup.WithContext(ctx)
	for _, l := range launches {
		group.Go(func() error { return r.start(starting, l, launches) })
	}
	err := group.Wait()
	// Docker would have run it once, and it may be a script that does harm each further time.
	for _, l := range launches {
		if l.keptUp && l.ends.Load() {
			r.say(l.service.Name, "removing %s, so that it does not keep running again", nameOf(l.object))
			err = errors.Join(err, r.delete(ctx, l.object))
		}
	}
	return err
}

func (r *run) start(ctx context.Context, l *launch, all map[string]*launch) error {
	// The versions of the Secrets stand for their contents, which a hash would let any reader of pods guess at.
	inputs := []string{r.host.Images[l.service.Name].ID}
	for _, input := range l.inputs {
		inputs = append(inputs, input.GetResourceVersion())
	}
	for _, name := range sortedKeys(l.service.DependsOn) {
		dependency, other := l.service.DependsOn[name], all[name]
		if other == nil { // It is optional, and not enabled.
			continue
		}
		r.say(l.service.Name, "needs %s (%s)", name, dependency.Condition)
		select {
		case <-other.applied:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if _, err := r.reach(ctx, other, stageOfCondition[dependency.Condition]); err != nil {
			if dependency.Required || ctx.Err() != nil {
				return err
			}
			r.say(l.service.Name, "starts without %s, which it does not require", name)
		}
		if dependency.Restart {
			inputs = append(inputs, other.version)
		}
	}
	metav1.SetMetaDataAnnotation(&l.template.ObjectMeta, inputsAnnotation, digest(inputs))
	l.version = digest(l.template)
	if err := r.apply(ctx, l.object); err != nil {
		return fmt.Errorf("%s: %w", l.service.Name, err)
	}
	close(l.applied)
	r.say(l.service.Name, "starting %s", nameOf(l.object))

	goal := ready
	if l.awaited {
		goal = finished
	}
	switch now, err := r.reach(ctx, l, goal); {
	case err != nil && isOptional(l.service.Name, all) && ctx.Err() == nil:
		r.say(l.service.Name, "is not running, and no service requires it: see wherry why -n %s %s", r.Namespace, nameOf(l.object))
	case err != nil:
		return err
	case now == finished:
		r.say(l.service.Name, "finished")
	default:
		r.say(l.service.Name, "ready%s", r.addresses(l.workload))
	}
	return nil
}

// isOptional reports whether others depend on a service, and all of them can do without it.
func isOptional(name string, all map[string]*launch) (optional bool) {
	for _, l := range all {
		if dependency, ok := l.service.DependsOn[name]; ok {
			if dependency.Required {
				return false
			}
			optional = true
		}
	}
	return optional
}

func digest[T any](value T) string {
	text, _ := json.Marshal(value) // Objects of the API always can be.
	return fmt.Sprintf("%.8x", sha256.Sum256(text))
}

// apply runs a Job again if it has changed or ended, as docker compose does with a container.
func (r *run) apply(ctx context.Context, obj client.Object) error {
	job, ok := obj.(*batchv1.Job)
	if !ok {
		return r.put(ctx, obj)
	}
	job.Annotations[specAnnotation] = digest(job.Spec)
	have, err := r.existing(ctx, job)
	if err != nil {
		return err
	}
	if old, ok := have.(*batchv1.Job); ok {
		if old.Annotations[specAnnotation] == job.Annotations[specAnnotation] && old.Status.Active > 0 && old.DeletionTimestamp == nil {
			return nil
		}
		if err := r.delete(ctx, old); err != nil {
			return err
		}
	}
	return r.api.Create(ctx, job)
}

// reach waits until a service has come to a stage, and returns the one that it is at.
func (r *run) reach(ctx context.Context, l *launch, want stage) (now stage, err error) {
	seen := sightings{}
	err = r.await(ctx, l.object, func() (bool, error) {
		have, err := r.existing(ctx, l.object)
		if err != nil || have == nil {
			return false, cmp.Or(err, errors.New("someone has deleted it"))
		}
		var pods corev1.PodList
		if err := r.api.List(ctx, &pods, client.InNamespace(r.Namespace), client.MatchingLabels(l.template.Labels)); err != nil {
			return false, err
		}
		if now, err = seen.progress(have, pods.Items, time.Now()); errors.Is(err, errEnds) {
			l.ends.Store(true)
			return false, err
		} else if err != nil {
			return false, r.withCause(ctx, have, err)
		}
		return now >= want, nil
	})
	if err != nil {
		return now, fmt.Errorf("%s: %w", l.service.Name, err)
	}
	return now, nil
}

// sightings holds, by pod, what earlier looks of one wait showed.
type sightings map[string]sighting

type sighting struct {
	// firstRestarts is the count at the first look, since only later crashes are this start's.
	firstRestarts, restarts int32
	// readySince is by this machine's clock.
	readySince time.Time
}

func (s sightings) note(pod string, status corev1.ContainerStatus, now time.Time) sighting {
	last, known := s[pod]
	if !known {
		last.firstRestarts = status.RestartCount
	}
	if !known || !status.Ready || status.RestartCount != last.restarts {
		last.readySince = now
	}
	last.restarts = status.RestartCount
	s[pod] = last
	return last
}

// progress judges a workload by its status and its pods.
func (s sightings) progress(obj client.Object, pods []corev1.Pod, now time.Time) (stage, error) {
	var want, running, settled int32
	current := true
	switch o := obj.(type) {
	case *appsv1.Deployment:
		want = *o.Spec.Replicas
		current = o.Status.ObservedGeneration >= o.Generation && o.Status.UpdatedReplicas == want && o.Status.Replicas == want
	case *batchv1.Job:
		want = *o.Spec.Completions - o.Status.Succeeded
		for _, c := range o.Status.Conditions {
			if c.Status == corev1.ConditionTrue && c.Type == batchv1.JobComplete {
				return finished, nil
			} else if c.Status == corev1.ConditionTrue && c.Type == batchv1.JobFailed {
				return pending, errors.New("it has failed")
			}
		}
		current = want > 0
	}
	_, isJob := obj.(*batchv1.Job)
	for _, pod := range pods {
		if pod.DeletionTimestamp != nil || podinfo.Ended(&pod) || len(pod.Status.ContainerStatuses) == 0 {
			continue
		}
		status := pod.Status.ContainerStatuses[0]
		seen := s.note(pod.Name, status, now)
		// An end from before this wait may have been a reboot's.
		again := seen.restarts > seen.firstRestarts || status.State.Waiting != nil && status.State.Waiting.Reason == "CrashLoopBackOff"
		if last := status.LastTerminationState.Terminated; last != nil && last.ExitCode == 0 && again && !isJob && current {
			return pending, errEnds
		}
		if seen.restarts-seen.firstRestarts >= mostRestarts {
			return pending, errors.New("it keeps crashing")
		}
		if status.State.Running != nil || status.RestartCount > 0 {
			running++
		}
		if status.Ready && (pod.Spec.Containers[0].ReadinessProbe != nil || now.Sub(seen.readySince) >= steadyAfter) {
			settled++
		}
	}
	switch {
	case current && settled >= want:
		return ready, nil
	case current && running >= want:
		return started, nil
	}
	return pending, nil
}

// addresses says where a service's published ports are.
func (r *run) addresses(w *workload) string {
	var places []string
	for _, port := range w.template.Spec.Containers[0].Ports {
		if port.HostPort != 0 {
			places = append(places, fmt.Sprintf("%s:%d/%s", cmp.Or(port.HostIP, r.host.Addr.String()), port.HostPort, strings.ToLower(string(port.Protocol))))
		}
	}
	if i := slices.IndexFunc(r.stack.support, func(obj client.Object) bool {
		service, ok := obj.(*corev1.Service)
		return ok && service.Spec.Type == corev1.ServiceTypeNodePort && sourceOf(obj) == sourceOf(w.object)
	}); i >= 0 {
		for _, port := range r.stack.support[i].(*corev1.Service).Spec.Ports {
			places = append(places, fmt.Sprintf("node port %d for %d", port.NodePort, port.Port))
		}
	}
	if len(places) == 0 {
		return ""
	}
	return " at " + strings.Join(places, ", ")
}
