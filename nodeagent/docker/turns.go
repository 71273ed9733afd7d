package docker

import (
	"context"
	"sync"
)

// turnsPerCore bounds the containers that are made, started or removed at once. More would finish no sooner, and would
// starve probes, heartbeats and the host's other work.
const turnsPerCore = 4

// turns lets a few costly calls run at once, and the others wait in line.
type turns struct {
	running chan struct{}
	// newcomer is held by the one call in line that begins a pod.
	newcomer chan struct{}
}

func newTurns(count int) turns {
	return turns{running: make(chan struct{}, count), newcomer: make(chan struct{}, 1)}
}

// take makes a call when its turn comes. Its deadline runs from then.
func (t turns) take(ctx context.Context, call func(context.Context) error) error {
	leave, err := enter(ctx, t.running)
	if err != nil {
		return err
	}
	defer leave()
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	return call(ctx)
}

// takeAsNewcomer is take for a pod's first call. Such calls join the line one by one, so in a burst the pods that have
// begun are finished first. Otherwise all would be ready only near the end, and each start would cost more, since
// runc reads the table of every mount on the host.
func (t turns) takeAsNewcomer(ctx context.Context, call func(context.Context) error) error {
	leave, err := enter(ctx, t.newcomer)
	if err != nil {
		return err
	}
	defer leave()
	return t.take(ctx, func(ctx context.Context) error {
		leave()
		return call(ctx)
	})
}

func enter(ctx context.Context, room chan struct{}) (leave func(), _ error) {
	select {
	case room <- struct{}{}:
		return sync.OnceFunc(func() { <-room }), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
