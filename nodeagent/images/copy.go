package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/distribution/reference"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
)

// CopyRepository names the copies of images that were built elsewhere, so that they take no name of the user's.
// Their tags are their digests.
const CopyRepository = "wherry.dev/copy"

// Builders is one pod's way to the images that were built on other nodes.
type Builders interface {
	// Find returns engine.ErrNotFound only if it is certain that none has built the name.
	Find(ctx context.Context, name string) (cluster.BuiltImage, error)
	Open(ctx context.Context, name, digest string) (io.ReadCloser, error)
}

// ensureCopy returns this node's copy of a built image, which it gets if need be.
func (s *Store) ensureCopy(ctx context.Context, name string, built cluster.BuiltImage, r Request) (engine.Image, error) {
	pinned, err := reference.ParseAnyReference(built.Digest)
	digested, ok := pinned.(reference.Digested)
	if err != nil || !ok {
		return engine.Image{}, &Error{ReasonPullFailed, fmt.Errorf("node %s gives %q as the digest of image %q", built.Node, built.Digest, r.Image)}
	}
	ref := CopyRepository + ":" + digested.Digest().Encoded()
	release, err := s.takeTurn(ctx, ref)
	if err != nil {
		return engine.Image{}, err
	}
	defer release()

	img, err := s.engine.Image(ctx, ref)
	switch {
	case err == nil:
		r.Event("Pulled", fmt.Sprintf("Container image %q from node %s already present on machine", r.Image, built.Node))
	case !errors.Is(err, engine.ErrNotFound):
		return img, &Error{ReasonInspectError, fmt.Errorf("inspecting image %q: %w", r.Image, err)}
	case r.BackOff != nil:
		return img, &Error{ReasonBackOff, fmt.Errorf("back-off %w", r.BackOff)}
	default:
		r.Event("Pulling", fmt.Sprintf("Copying image %q from node %s", r.Image, built.Node))
		began := time.Now()
		if img, err = s.copy(ctx, ref, built.Digest, r); err != nil {
			return img, &Error{ReasonPullFailed, fmt.Errorf("copying image %q from node %s: %w", r.Image, built.Node, err)}
		}
		r.Event("Pulled", fmt.Sprintf("Successfully copied image %q (%s) in %s. Image size: %d bytes.", r.Image, built.Digest, time.Since(began).Round(time.Millisecond), img.Size))
	}
	s.touch(img.ID)
	if err := errors.Join(s.record(ref, "", img.ID), s.recordCopy(name, copied{ref, built.Tagged})); err != nil {
		return img, &Error{ReasonPullFailed, err}
	}
	return img, nil
}

// takeTurn has the replicas that start together wait for one copy.
func (s *Store) takeTurn(ctx context.Context, ref string) (release func(), _ error) {
	mine := make(chan struct{})
	for {
		theirs, taken := s.copying.LoadOrStore(ref, mine)
		if !taken {
			return func() { s.copying.Delete(ref); close(mine) }, nil
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Store) copy(ctx context.Context, ref, digest string, r Request) (engine.Image, error) {
	err := s.transfer(ctx, func(ctx context.Context, progress func()) error {
		archive, err := r.Builders.Open(ctx, r.Image, digest)
		if err != nil {
			return err
		}
		defer archive.Close()
		return s.engine.Load(ctx, io.TeeReader(archive, onWrite(progress)), digest, ref)
	})
	if err != nil {
		return engine.Image{}, err
	}
	return s.engine.Image(ctx, ref)
}

type onWrite func()

func (f onWrite) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

// lastCopy returns the copy that a name last stood for, so that containers restart while their builder is away.
func (s *Store) lastCopy(ctx context.Context, name string, r Request) (engine.Image, bool) {
	s.mu.Lock()
	last, known := s.ledger.Copies[name]
	s.mu.Unlock()
	if !known {
		return engine.Image{}, false
	}
	img, err := s.engine.Image(ctx, last.Ref)
	if err == nil {
		s.touch(img.ID)
		r.Event("Pulled", fmt.Sprintf("The builder of image %q does not offer it just now: using the last copy on this machine", r.Image))
	}
	return img, err == nil
}

// hasLaterCopy reports whether a name last stood for a later build than the given one.
func (s *Store) hasLaterCopy(name string, built cluster.BuiltImage) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger.Copies[name].Tagged.After(built.Tagged)
}

// recordCopy notes the copy that a name stands for, or with the zero value that it stands for none.
func (s *Store) recordCopy(name string, c copied) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.ledger.Copies[name]; last.Ref == c.Ref && last.Tagged.Equal(c.Tagged) {
		return nil
	}
	if delete(s.ledger.Copies, name); c.Ref != "" {
		s.ledger.Copies[name] = c
	}
	return s.ledger.save()
}

// pulledHere tells an image that Wherry pulled from one that the host's user put there.
func (s *Store) pulledHere(name, id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.ledger.Pulled, pulled{name, id})
}
