package engine

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	defaultRelist  = time.Minute
	firstReconnect = 100 * time.Millisecond
	lastReconnect  = 2 * time.Second
)

// EventSource is the part of an engine that a Generator reads.
type EventSource interface {
	// Subscribe returns once it listens. It then sends the pod of each container that changes, until the
	// context ends or it sends an error. Events may be lost without notice.
	Subscribe(ctx context.Context) (<-chan types.UID, <-chan error)
	List(ctx context.Context, pod types.UID) ([]Summary, error)
}

// A Generator says which pods to look at again. Events are only hints, so it backs them with a slow listing.
type Generator struct {
	Source EventSource
	// Wake is told of a pod whose containers may have changed. It must not block.
	Wake func(types.UID)
	// Tended reports whether anyone still looks after a pod. Other pods are woken by every listing, since the engine
	// may list a container before it can be inspected, and then list it unchanged.
	Tended func(types.UID) bool
	// Health is told nil when the engine answers, and the error when it does not.
	Health func(error)
	// Relist is the least time between listings. Zero means a minute.
	Relist time.Duration

	last map[string]Summary
}

// Run follows the engine, across its restarts, until the context ends.
func (g *Generator) Run(ctx context.Context) {
	if g.Relist == 0 {
		g.Relist = defaultRelist
	}
	delay := firstReconnect
	for {
		began := time.Now()
		err := g.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		g.Health(err)
		if time.Since(began) > lastReconnect {
			delay = firstReconnect
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		delay = min(2*delay, lastReconnect)
	}
}

func (g *Generator) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// Subscribing before listing leaves no gap between the two.
	events, failed := g.Source.Subscribe(ctx)
	select {
	case err := <-failed:
		return err
	default:
	}
	if err := g.relist(ctx, true); err != nil {
		return err
	}
	g.Health(nil)

	timer := time.NewTimer(wait.Jitter(g.Relist, 0.5))
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case err := <-failed:
			return err
		case pod := <-events:
			g.Wake(pod)
			// A container may come and go between listings, with the news of its going lost.
			g.last["pod/"+string(pod)] = Summary{PodUID: pod}
		case <-timer.C:
			if err := g.relist(ctx, false); err != nil {
				return err
			}
			timer.Reset(wait.Jitter(g.Relist, 0.5))
		}
	}
}

// relist wakes the pods whose containers differ from the last listing or are left over, or all of them.
func (g *Generator) relist(ctx context.Context, all bool) error {
	list, err := g.Source.List(ctx, "")
	if err != nil {
		return err
	}
	now := make(map[string]Summary, len(list))
	for _, c := range list {
		now[c.ID] = c
		if all || g.last[c.ID] != c || !g.Tended(c.PodUID) {
			g.Wake(c.PodUID)
		}
	}
	for id, c := range g.last {
		if _, ok := now[id]; !ok {
			g.Wake(c.PodUID)
		}
	}
	g.last = now
	return nil
}
