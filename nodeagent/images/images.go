// Package images gets the images that pods need, from registries or from the nodes that built them, and removes
// those that it brought when the disk runs short.
package images

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/distribution/reference"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
)

const (
	// parallelPulls leaves a slow line some chance of finishing any one of them.
	parallelPulls = 5
	// A pull of which the engine says nothing for this long is given up.
	stallTimeout  = 5 * time.Minute
	progressEvery = 20 * time.Second
)

// The reasons for which a container waits for its image.
const (
	ReasonInvalid      = "InvalidImageName"
	ReasonNeverPull    = "ErrImageNeverPull"
	ReasonPullFailed   = "ErrImagePull"
	ReasonBackOff      = "ImagePullBackOff"
	ReasonInspectError = "ImageInspectError"
)

// Error says why there is no image, with a reason for the container's status.
type Error struct {
	Reason string
	error
}

func (e *Error) Unwrap() error { return e.error }

// Store is the node's access to images.
type Store struct {
	engine engine.Images
	slots  chan struct{}
	// hostConfig is the path of the host's Docker credentials, or empty if pods may not use them.
	hostConfig string
	// copying holds, for each copy under way, a channel that is closed when it ends.
	copying sync.Map

	mu     sync.Mutex
	ledger ledger
	used   map[string]time.Time
}

// Open returns a Store that records what it pulls in a file.
func Open(e engine.Images, ledgerPath, hostConfig string) (*Store, error) {
	s := &Store{engine: e, slots: make(chan struct{}, parallelPulls), hostConfig: hostConfig, used: map[string]time.Time{}}
	return s, s.ledger.load(ledgerPath)
}

// Request is a container's need of an image.
type Request struct {
	Image  string
	Policy corev1.PullPolicy
	// BackOff, if set, is the failure after which it is too soon to pull again.
	BackOff error
	// Secrets returns the pod's pull secrets. It is called only if there is to be a pull.
	Secrets  func(context.Context) []*corev1.Secret
	Builders Builders
	// Event reports a step.
	Event func(reason, message string)
}

// Ensure returns the image, copying or pulling it if the policy says so. An *Error is one for the pod's status.
func (s *Store) Ensure(ctx context.Context, r Request) (engine.Image, error) {
	// The tag is made explicit, since a pull without one fetches every tag.
	named, err := reference.ParseDockerRef(r.Image)
	if err != nil {
		return engine.Image{}, &Error{ReasonInvalid, fmt.Errorf("image %q is not a valid name: %w", r.Image, err)}
	}
	name := named.String()
	local, err := s.engine.Image(ctx, name)
	if err != nil && !errors.Is(err, engine.ErrNotFound) {
		return local, &Error{ReasonInspectError, fmt.Errorf("inspecting image %q: %w", r.Image, err)}
	}
	// A name that the host's user has given is theirs, whatever a builder has.
	if _, tagged := named.(reference.Tagged); !tagged || r.Policy != corev1.PullIfNotPresent || err == nil && !s.pulledHere(name, local.ID) {
		return s.ensurePulled(ctx, named, local, r)
	}

	built, findErr := r.Builders.Find(ctx, r.Image)
	unsure := findErr != nil && !errors.Is(findErr, engine.ErrNotFound)
	// One builder's absence must not bring back another's older build.
	if unsure || built.Unsure && s.hasLaterCopy(name, built) {
		if img, ok := s.lastCopy(ctx, name, r); ok {
			return img, nil
		}
	}
	if findErr == nil {
		return s.ensureCopy(ctx, name, built, r)
	}
	img, err := s.ensurePulled(ctx, named, local, r)
	if err == nil {
		return img, s.recordCopy(name, copied{})
	}
	// The image may have been pruned on its builder, while pods still run it here.
	if img, ok := s.lastCopy(ctx, name, r); ok {
		return img, nil
	}
	if failed, ok := errors.AsType[*Error](err); ok && unsure && failed.Reason == ReasonPullFailed {
		failed.error = fmt.Errorf("%w; nor can it be copied: %w", failed.error, findErr)
	}
	return img, err
}

// ensurePulled is given the image that has the name now, if any.
func (s *Store) ensurePulled(ctx context.Context, named reference.Named, local engine.Image, r Request) (engine.Image, error) {
	present := local.ID != ""
	switch {
	case present && r.Policy != corev1.PullAlways:
		r.Event("Pulled", fmt.Sprintf("Container image %q already present on machine", r.Image))
		s.touch(local.ID)
		return local, nil
	case r.Policy == corev1.PullNever:
		return local, &Error{ReasonNeverPull, fmt.Errorf("image %q is not on this node and imagePullPolicy is Never: build or load it here", r.Image)}
	case r.BackOff != nil:
		return local, &Error{ReasonBackOff, fmt.Errorf("back-off %w", r.BackOff)}
	}

	r.Event("Pulling", fmt.Sprintf("Pulling image %q", r.Image))
	began := time.Now()
	img, err := s.pull(ctx, named, r)
	if err != nil {
		err = fmt.Errorf("pulling image %q: %w", r.Image, err)
		if present {
			err = fmt.Errorf("%w; this node has an image of that name: set imagePullPolicy to IfNotPresent to use it", err)
		}
		return img, &Error{ReasonPullFailed, err}
	}
	r.Event("Pulled", fmt.Sprintf("Successfully pulled image %q in %s. Image size: %d bytes.", r.Image, time.Since(began).Round(time.Millisecond), img.Size))
	s.touch(img.ID)
	if err := s.record(named.String(), local.ID, img.ID); err != nil {
		return img, &Error{ReasonPullFailed, err}
	}
	return img, nil
}

// pull tries each credential in turn. The engine itself merges concurrent downloads of a layer.
func (s *Store) pull(ctx context.Context, named reference.Named, r Request) (engine.Image, error) {
	credentials, problems := s.credentials(named, r.Secrets(ctx))
	var err error
	for _, credential := range credentials {
		if err = s.pullWith(ctx, named.String(), credential, r); err == nil {
			return s.engine.Image(ctx, named.String())
		}
	}
	return engine.Image{}, errors.Join(err, problems)
}

func (s *Store) pullWith(ctx context.Context, ref string, credential engine.Credential, r Request) error {
	return s.transfer(ctx, func(ctx context.Context, progress func()) error {
		// Reports thin out, since a pod may have only so many Events before they are dropped.
		interval := progressEvery
		next := time.Now().Add(interval)
		return s.engine.Pull(ctx, ref, credential, func(done, total int64) {
			if progress(); time.Now().After(next) {
				interval *= 2
				next = time.Now().Add(interval)
				r.Event("Pulling", fmt.Sprintf("Pulling image %q: %d of %d MiB", r.Image, done>>20, total>>20))
			}
		})
	})
}

// transfer runs a pull or a copy when there is a slot for it, and ends it if it stalls.
func (s *Store) transfer(ctx context.Context, run func(ctx context.Context, progress func()) error) error {
	select {
	case s.slots <- struct{}{}:
		defer func() { <-s.slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(stallTimeout, func() { cancel(fmt.Errorf("no progress for %s", stallTimeout)) })
	defer stalled.Stop()
	err := run(ctx, func() { stalled.Reset(stallTimeout) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// touch notes that an image is used. The first use of one also forgets those that are not ours to remove.
func (s *Store) touch(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.used[id]; !known {
		maps.DeleteFunc(s.used, func(id string, last time.Time) bool {
			return time.Since(last) > leastIdle && !slices.ContainsFunc(s.ledger.Pulled, func(p pulled) bool { return p.ID == id })
		})
	}
	s.used[id] = time.Now()
}
