package pods

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/nodeagent/podspec"
)

// leastGrace is what a container has between its stop signal and KILL even when its time is up. One whose preStop
// hook took all of the time has twice that.
const leastGrace = time.Second

func (w *worker) stop(ctx context.Context, s stop) {
	t, i := task{stopping, s.ID}, w.instances[s.ID]
	if j := w.jobs[t]; j != nil && s.By.Before(j.by) {
		j.cancel(errSuperseded) // The next pass stops it anew, with the nearer deadline.
	}
	pod := w.Pod
	c, known := podspec.Find(pod, i.Name)
	var hook func(context.Context) error
	if known && s.Why != "" && !i.Drained && c.Hooks().PreStop != nil && s.By.After(w.Clock.Now()) {
		// With no sandbox, a hook that would dial fails and says so.
		sandbox := wiredSandbox{addr: w.PodIP}
		if w.inSandbox(i) {
			sandbox.Container = w.sandbox().Container
		}
		target := w.target(pod, c, i.ID, sandbox)
		hook = func(ctx context.Context) error { return target.Hook(ctx, c.Hooks().PreStop) }
	}
	j := w.spawn(ctx, t, func(ctx context.Context) error {
		least := leastGrace
		if hook != nil {
			hookCtx, cancel := context.WithTimeout(ctx, s.By.Sub(w.Clock.Now()))
			defer cancel()
			if err := hook(hookCtx); err != nil && ctx.Err() == nil {
				w.Events.Eventf(c.Reference(pod), corev1.EventTypeWarning, "FailedPreStopHook", "preStop hook: %v", err)
			}
			least *= 2
		}
		if s.HookOnly {
			return nil
		}
		if err := w.Containers.Stop(ctx, s.ID, max(s.By.Sub(w.Clock.Now()), least)); err != nil {
			return fmt.Errorf("stopping container %.12s: %w", s.ID, err)
		}
		return nil
	}, nil)
	if j == nil {
		return
	}
	if known && s.Why != "" && !i.Drained {
		w.Events.Event(c.Reference(pod), corev1.EventTypeNormal, "Killing", s.Why)
	}
	j.by, i.Drained, i.Replaced = s.By, true, i.Replaced || s.Replace
}

func (w *worker) remove(ctx context.Context, i *instance) {
	c := i.Container
	w.spawn(ctx, task{removing, c.ID}, func(ctx context.Context) error {
		if !c.IsSandbox() {
			if err := errors.Join(w.links.remove(c), removeFile(w.dir.terminationLog(c.Meta))); err != nil {
				return err
			}
		}
		if err := w.Containers.Remove(ctx, c.ID); err != nil {
			return fmt.Errorf("removing container %.12s: %w", c.ID, err)
		}
		return nil
	}, func(err error) { i.Gone = err == nil })
}

func (w *worker) release(ctx context.Context) {
	uid := w.pod.UID
	w.spawn(ctx, task{verb: releasing}, func(context.Context) error {
		w.objects.Close()
		return errors.Join(w.Network.Detach(uid), w.volumes.Release())
	}, func(err error) { w.Released = err == nil })
}

func (w *worker) purge(ctx context.Context) {
	pod, gone := w.pod, w.gone
	w.spawn(ctx, task{verb: purging}, func(ctx context.Context) error {
		// The volumes are released by now, so nothing is mounted in the folder.
		if err := errors.Join(w.links.purge(pod.UID), os.RemoveAll(string(w.dir))); err != nil || gone {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, apiTimeout)
		defer cancel()
		err := w.Client.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID)),
		})
		if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
			return fmt.Errorf("deleting the Pod: %w", err)
		}
		return nil
	}, func(err error) { w.Purged = err == nil })
}
