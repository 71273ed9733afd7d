package docker

import (
	"context"
	"math"
	"net/url"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
)

// startErrorCode is the exit code that Kubernetes gives a container whose process never ran.
const startErrorCode = 128

// List implements engine.Containers.
func (e *Engine) List(ctx context.Context, pod types.UID) ([]engine.Summary, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, err := e.api().ContainerList(ctx, client.ContainerListOptions{All: true, Filters: e.ownedBy(pod)})
	if err != nil {
		return nil, plain(err)
	}
	var ours []engine.Summary
	for _, c := range list.Items {
		if isOurs(c) {
			uid, _ := podOf(c.Labels)
			ours = append(ours, engine.Summary{ID: c.ID, PodUID: uid, State: stateOf(c.State), Paused: c.State == container.StatePaused})
		}
	}
	return ours, nil
}

func stateOf(state container.ContainerState) engine.State {
	switch state {
	case container.StateCreated:
		return engine.Created
	case container.StateRunning, container.StatePaused, container.StateRestarting:
		return engine.Running
	default:
		return engine.Exited
	}
}

// Inspect implements engine.Containers.
func (e *Engine) Inspect(ctx context.Context, id string) (engine.Container, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.inspect(ctx, id, nil)
	if err != nil {
		return engine.Container{}, err
	}
	s := &got.State
	c := engine.Container{
		Meta: metaOf(got.Config.Labels), ID: got.ID, LogPath: got.LogPath,
		Paused: s.Paused, PID: s.Pid, StartedAt: parseTime(s.StartedAt),
	}
	// Status is no guide here: it reads "removing" whether or not the container ever ran.
	switch {
	case s.Running:
		c.State = engine.Running
	case !c.StartedAt.IsZero():
		c.State, c.ExitCode, c.FinishedAt = engine.Exited, int32(s.ExitCode), parseTime(s.FinishedAt)
		c.OOMKilled = !c.IsSandbox() && e.ranOutOfMemory(got.ID, s)
	case s.Error != "":
		c.State, c.ExitCode, c.StartError = engine.Exited, startErrorCode, s.Error
		c.StartedAt, c.FinishedAt = parseTime(got.Created), parseTime(got.Created)
	default:
		c.State = engine.Created
	}
	return c, nil
}

func parseTime(s string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, s)
	return t
}

// Start implements engine.Containers.
func (e *Engine) Start(ctx context.Context, id string) error {
	return e.turns.take(ctx, func(ctx context.Context) error {
		_, err := e.api().ContainerStart(ctx, id, client.ContainerStartOptions{})
		return plain(err)
	})
}

// Stop implements engine.Containers.
func (e *Engine) Stop(ctx context.Context, id string, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace+changeTimeout)
	defer cancel()
	_, err := e.api().ContainerStop(ctx, id, client.ContainerStopOptions{Timeout: seconds(grace)})
	return unlessGone(err)
}

// seconds is never negative, which to Docker would mean for ever.
func seconds(d time.Duration) *int { return new(int(math.Ceil(max(d, 0).Seconds()))) }

// Resume implements engine.Containers.
func (e *Engine) Resume(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	_, err := e.api().ContainerUnpause(ctx, id, client.ContainerUnpauseOptions{})
	return unlessGone(err)
}

// Resize implements engine.Containers.
func (e *Engine) Resize(ctx context.Context, id string, to engine.Resources) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	_, err := e.api().ContainerUpdate(ctx, id, client.ContainerUpdateOptions{Resources: new(resourcesOf(to))})
	return plain(err)
}

// Remove implements engine.Containers.
func (e *Engine) Remove(ctx context.Context, id string) error {
	return e.turns.take(ctx, func(ctx context.Context) error {
		// Each VOLUME of an image becomes an anonymous volume, which would leak.
		_, err := e.api().ContainerRemove(ctx, id, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true})
		return unlessGone(err)
	})
}

// WrittenBytes implements engine.Containers.
func (e *Engine) WrittenBytes(ctx context.Context, id string) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	got, err := e.inspect(ctx, id, url.Values{"size": {"1"}})
	return got.SizeRw, err
}

func unlessGone(err error) error {
	if cerrdefs.IsNotFound(err) {
		return nil
	}
	return plain(err)
}
