package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/api/types/registry"
	"github.com/moby/moby/client"

	"wherry.dev/wherry/nodeagent/engine"
)

// Image implements engine.Images.
func (e *Engine) Image(ctx context.Context, ref string) (engine.Image, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.api().ImageInspect(ctx, ref)
	if err != nil {
		return engine.Image{}, plain(err)
	}
	img := engine.Image{ID: got.ID, Tags: got.RepoTags, Size: got.Size}
	if got.Config != nil {
		img.User = got.Config.User
	}
	// An image may be known in several repositories, and only the one asked for is the pod's business.
	if named, err := reference.ParseNormalizedNamed(ref); err == nil {
		for _, known := range got.RepoDigests {
			if digest, ok := strings.CutPrefix(known, reference.FamiliarName(named)+"@"); ok {
				img.Digest = named.Name() + "@" + digest
				break
			}
		}
	}
	return img, nil
}

// ListImages returns the host's images. Their Tags include the names by digest.
func (e *Engine) ListImages(ctx context.Context) ([]engine.Image, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	listed, err := e.api().ImageList(ctx, client.ImageListOptions{})
	var all []engine.Image
	for _, img := range listed.Items {
		names := slices.DeleteFunc(slices.Concat(img.RepoTags, img.RepoDigests), func(name string) bool { return strings.HasPrefix(name, "<none>") })
		all = append(all, engine.Image{ID: img.ID, Tags: names, Size: img.Size})
	}
	return all, plain(err)
}

// AwaitImageChange returns once an image has come, gone or been named after the given time.
func (e *Engine) AwaitImageChange(ctx context.Context, since time.Time) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changes := e.api().Events(ctx, client.EventsListOptions{
		Since: since.Format(time.RFC3339Nano), Filters: client.Filters{}.Add("type", string(events.ImageEventType)),
	})
	select {
	case <-changes.Messages:
		return nil
	case err := <-changes.Err:
		return err
	}
}

// Pull implements engine.Images.
func (e *Engine) Pull(ctx context.Context, ref string, auth engine.Credential, progress func(done, total int64)) error {
	encoded, err := authconfig.Encode(registry.AuthConfig{
		Username: auth.Username, Password: auth.Password, IdentityToken: auth.IdentityToken,
	})
	if err != nil {
		return err
	}
	reply, err := e.api().ImagePull(ctx, ref, client.ImagePullOptions{RegistryAuth: encoded})
	if err != nil {
		return plain(err)
	}
	defer reply.Close()
	return readProgress(reply, progress)
}

// readProgress reads a reply to its end, since a failure arrives inside a successful response.
func readProgress(reply io.Reader, progress func(done, total int64)) error {
	type count struct{ Current, Total int64 }
	var sum count
	layers := map[string]count{}
	for decoder := json.NewDecoder(reply); ; {
		var m struct {
			ID, Status, Error string
			ProgressDetail    count
			ErrorDetail       struct{ Message string }
		}
		switch err := decoder.Decode(&m); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("reading Docker's reply: %w", err)
		case m.ErrorDetail.Message != "":
			return errors.New(m.ErrorDetail.Message)
		case m.Error != "":
			return errors.New(m.Error)
		case m.Status == "Downloading":
			sum.Current += m.ProgressDetail.Current - layers[m.ID].Current
			sum.Total += m.ProgressDetail.Total - layers[m.ID].Total
			layers[m.ID] = m.ProgressDetail
		}
		progress(sum.Current, sum.Total)
	}
}

// RemoveImage implements engine.Images.
func (e *Engine) RemoveImage(ctx context.Context, ref string) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	_, err := e.api().ImageRemove(ctx, ref, client.ImageRemoveOptions{PruneChildren: true})
	return unlessGone(err)
}
