package control

import (
	"context"
	"hash/maphash"
	"sync"
	"time"
)

var nameSeed = maphash.MakeSeed()

// bells tell of changes to objects. Names share a fixed number of them, so there is nothing to clean up, and
// yet a change wakes few of the writers that wait.
type bells struct {
	mu sync.Mutex
	// Each is closed at the next change, if anyone waits.
	all [64]chan struct{}
}

func (b *bells) of(name string) *chan struct{} {
	return &b.all[maphash.String(nameSeed, name)%uint64(len(b.all))]
}

func (b *bells) next(name string) <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	bell := b.of(name)
	if *bell == nil {
		*bell = make(chan struct{})
	}
	return *bell
}

func (b *bells) ring(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if bell := b.of(name); *bell != nil {
		close(*bell)
		*bell = nil
	}
}

// await returns once a change to the named object has made a condition on the store hold, or the context ends.
func (w *watched) await(ctx context.Context, name string, holds func() bool) error {
	for {
		changed := w.changes.next(name)
		if holds() || w.informer.IsStopped() {
			return nil
		}
		select {
		case <-changed:
		case <-time.After(time.Second): // A fresh listing advances the store without a notice of what came and went.
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
