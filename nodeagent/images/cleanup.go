package images

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"wherry.dev/wherry/nodeagent/engine"
)

// leastIdle spares an image between its pull and the making of its container.
const leastIdle = 2 * time.Minute

// A ledger lists the images that Wherry brought to this host, oldest first. It may remove no others.
type ledger struct {
	path   string
	Pulled []pulled `json:"pulled"`
	// Copies gives the copy that each name of a built image last stood for.
	Copies map[string]copied `json:"copies,omitempty"`
}

type copied struct {
	Ref string `json:"ref"`
	// Tagged is when its builder gave it the name.
	Tagged time.Time `json:"tagged"`
}

type pulled struct {
	Ref string `json:"ref"`
	ID  string `json:"id"`
}

func (l *ledger) load(path string) error {
	l.path, l.Copies = path, map[string]copied{}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	// A ledger that a power cut spoiled is started anew. Its images are then kept, which is the safe side.
	if err == nil && json.Unmarshal(text, l) != nil {
		l.Pulled = nil
	}
	return err
}

func (l *ledger) save() error {
	text, err := json.Marshal(l)
	if err == nil {
		err = os.WriteFile(l.path+".new", text, 0o600)
	}
	if err == nil {
		err = os.Rename(l.path+".new", l.path)
	}
	if err != nil {
		return fmt.Errorf("recording pulled images: %w", err)
	}
	return nil
}

// record notes a pull, unless the name was on the host already by someone else's doing.
func (s *Store) record(ref, before, after string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	theirs := before != "" && !slices.Contains(s.ledger.Pulled, pulled{ref, before})
	if theirs || slices.Contains(s.ledger.Pulled, pulled{ref, after}) {
		return nil
	}
	s.ledger.Pulled = append(s.ledger.Pulled, pulled{ref, after})
	return s.ledger.save()
}

// CleanUp removes pulled images that no container uses, those longest unused first, until there is enough room.
func (s *Store) CleanUp(ctx context.Context, now time.Time, inUse map[string]bool, enough func() bool) error {
	s.mu.Lock()
	idle := slices.DeleteFunc(slices.Clone(s.ledger.Pulled), func(p pulled) bool { return inUse[p.ID] || now.Sub(s.used[p.ID]) < leastIdle })
	slices.SortStableFunc(idle, func(a, b pulled) int { return s.used[a.ID].Compare(s.used[b.ID]) })
	s.mu.Unlock()

	for _, p := range idle {
		if enough() {
			break
		}
		if err := s.remove(ctx, p); err != nil {
			klog.FromContext(ctx).V(1).Info("Keeping an image", "image", p.Ref, "why", err)
			continue
		}
		s.mu.Lock()
		s.ledger.Pulled = slices.DeleteFunc(s.ledger.Pulled, func(other pulled) bool { return other == p })
		maps.DeleteFunc(s.ledger.Copies, func(_ string, c copied) bool { return c.Ref == p.Ref })
		delete(s.used, p.ID)
		err := s.ledger.save()
		s.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// remove goes by name where it can, so that an image which someone has also tagged only loses our name.
func (s *Store) remove(ctx context.Context, p pulled) error {
	switch img, err := s.engine.Image(ctx, p.Ref); {
	case err == nil && img.ID == p.ID:
		return s.engine.RemoveImage(ctx, p.Ref)
	case err != nil && !errors.Is(err, engine.ErrNotFound):
		return err
	}
	// The name has moved on to another image.
	switch img, err := s.engine.Image(ctx, p.ID); {
	case errors.Is(err, engine.ErrNotFound), err == nil && len(img.Tags) > 0:
		return nil
	case err != nil:
		return err
	}
	return s.engine.RemoveImage(ctx, p.ID)
}
