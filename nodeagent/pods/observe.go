package pods

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
	"wherry.dev/wherry/nodeagent/probe"
)

const (
	lostMessage  = "The container was removed from the node before its exit was seen"
	lostExitCode = 137

	mostMessageBytes = 4096
	// mostPodMessageBytes is shared out among a pod's containers, to keep its status small.
	mostPodMessageBytes = 12 << 10
	mostLogTailBytes    = 2048
	mostLogTailLines    = 80
	logTailTimeout      = 5 * time.Second
)

// recall rebuilds instances from the status that an earlier agent reported. That carries readiness across a
// restart, and keeps a container that someone has since removed from running a second time.
func recall(pod *corev1.Pod) map[string]*instance {
	instances := map[string]*instance{}
	for _, cs := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		add := func(id string, attempt int32) *instance {
			i := &instance{Hooked: true, Applied: ptr.Deref(cs.Resources, corev1.ResourceRequirements{})}
			i.ID = strings.TrimPrefix(id, idScheme)
			i.Meta = engine.Meta{PodUID: pod.UID, Namespace: pod.Namespace, Pod: pod.Name, Name: cs.Name, Attempt: attempt, Image: cs.Image}
			if id == cs.ContainerID {
				i.User = cs.User
			}
			if digest, pulled := strings.CutPrefix(cs.ImageID, imageScheme); pulled {
				i.ImageDigest = digest
			} else {
				i.ImageID = strings.TrimPrefix(cs.ImageID, idScheme)
			}
			if i.ID != "" {
				instances[i.ID] = i
			}
			return i
		}
		attempt := cs.RestartCount
		if running := cs.State.Running; running != nil {
			i := add(cs.ContainerID, attempt)
			i.State, i.StartedAt = engine.Running, running.StartedAt.Time
			i.Health = probe.Health{Started: ptr.Deref(cs.Started, false), Ready: cs.Ready}
			attempt--
		}
		for _, t := range []*corev1.ContainerStateTerminated{cs.State.Terminated, cs.LastTerminationState.Terminated} {
			if t == nil {
				continue
			}
			i := add(t.ContainerID, attempt)
			i.State, i.ExitCode, i.Message = engine.Exited, t.ExitCode, t.Message
			i.StartedAt, i.FinishedAt, i.OOMKilled = t.StartedAt.Time, t.FinishedAt.Time, t.Reason == reasonOOMKilled
			if t.Reason == reasonStartError {
				i.StartError = t.Message
			}
			attempt--
		}
	}
	return instances
}

// observe brings the instances up to date with the engine. After an error they are unknown, not absent.
func (w *worker) observe(ctx context.Context) error {
	list, err := w.Containers.List(ctx, w.pod.UID)
	if err != nil {
		return fmt.Errorf("listing containers: %w", err)
	}
	present := map[string]bool{}
	for _, listed := range list {
		// The list can show a container that the engine has removed. Only inspecting it tells.
		if i := w.instances[listed.ID]; w.observed && i.exited() && !i.Gone && listed.State != engine.Running {
			present[listed.ID] = true
			continue
		}
		switch c, err := w.Containers.Inspect(ctx, listed.ID); {
		case err == nil:
			present[c.ID] = true
			w.learn(ctx, c)
		case !errors.Is(err, engine.ErrNotFound):
			return fmt.Errorf("inspecting container %.12s: %w", listed.ID, err)
		}
	}
	for id, i := range w.instances {
		switch {
		case present[id]:
			w.Purged = false
		case i.IsSandbox() || i.State == engine.Created:
			delete(w.instances, id)
		case i.running():
			i.State, i.ExitCode, i.FinishedAt, i.Message, i.Paused = engine.Exited, lostExitCode, w.Clock.Now(), lostMessage, false
			fallthrough
		default:
			i.Gone = true
		}
	}

	// A container may be seen running before the job that wired its sandbox is collected, or after the agent that did
	// so has died. Asking last means that it is never reported without its address.
	if addr, ok := w.Network.Address(w.pod.UID); ok {
		w.PodIP = addr
	}

	w.Instances = slices.SortedFunc(maps.Values(w.instances), func(a, b *instance) int {
		return cmp.Or(cmp.Compare(a.Attempt, b.Attempt), strings.Compare(a.Name, b.Name), a.StartedAt.Compare(b.StartedAt))
	})
	for _, i := range w.Instances {
		if history := w.history(i.Name); i.Gone && slices.Index(history, i) < len(history)-2 {
			delete(w.instances, i.ID)
		}
		i.Interrupted = i.Interrupted || !w.observed && i.exited() && w.sandbox() == nil
	}
	maps.DeleteFunc(w.failures, func(t task, _ *failure) bool { return w.moot(t) })
	w.observed = true
	return nil
}

func (w *worker) learn(ctx context.Context, c engine.Container) {
	spec, inSpec := podspec.Find(w.Pod, c.Name)
	i := w.instances[c.ID]
	if i == nil {
		i = &instance{}
		if inSpec {
			i.Applied = spec.Resources
		}
		w.instances[c.ID] = i
	}
	before := *i
	i.Container, i.Gone = c, false
	// The engine may have known this only from a log that has since moved on.
	i.OOMKilled = c.OOMKilled || before.OOMKilled && i.exited()
	if c.IsSandbox() {
		i.Restarted = c.ID == w.record.ID && c.PID != w.record.PID
		return
	}
	if !inSpec {
		return
	}
	i.Hooked = i.Hooked || spec.Hooks().PostStart == nil
	i.Started = i.Started || spec.StartupProbe == nil
	if i.running() && i.User == nil {
		i.User = userOf(c.PID)
	}
	if c.LogPath != "" && before.LogPath == "" {
		if err := w.links.add(c); err != nil {
			w.log.Error(err, "Cannot link a container's log for log shippers", "container", c.Name)
		}
	}
	if i.exited() && !before.exited() {
		i.Message = w.terminationMessage(ctx, spec, i)
	}
}

func (w *worker) terminationMessage(ctx context.Context, c podspec.Container, i *instance) string {
	limit := min(mostMessageBytes, mostPodMessageBytes/(len(w.Pod.Spec.InitContainers)+len(w.Pod.Spec.Containers)))
	message := tail{limit: limit}
	// The container sees this file as a mount, so it cannot put a link in its place.
	if f, err := os.Open(w.dir.terminationLog(i.Meta)); err == nil {
		if info, err := f.Stat(); err == nil {
			_, _ = io.Copy(&message, io.NewSectionReader(f, max(info.Size()-int64(limit), 0), int64(limit)))
		}
		f.Close()
	}
	if len(message.text) == 0 && i.ExitCode != 0 && i.StartError == "" && c.TerminationMessagePolicy == corev1.TerminationMessageFallbackToLogsOnError {
		ctx, cancel := context.WithTimeout(ctx, logTailTimeout)
		defer cancel()
		message.limit = min(limit, mostLogTailBytes)
		if err := w.Streams.Logs(ctx, i.ID, engine.LogOptions{TailLines: new(int64(mostLogTailLines))}, &message, &message); err != nil {
			return "The log could not be read: " + err.Error()
		}
	}
	return string(bytes.ToValidUTF8(message.text, []byte("?")))
}

// tail keeps the end of what is written to it.
type tail struct {
	limit int
	text  []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p...)
	t.text = t.text[max(len(t.text)-t.limit, 0):]
	return len(p), nil
}
