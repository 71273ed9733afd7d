package docker

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"

	"github.com/docker/docker/api/types/versions"
	"github.com/docker/docker/client"

	"wherry.dev/wherry/nodeagent/engine"
)

// identityAPI is the first version that tells where an image came from.
const identityAPI = "1.53"

// BuiltImage implements engine.Images.
func (e *Engine) BuiltImage(ctx context.Context, ref string) (engine.Image, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.api().ImageInspect(ctx, ref)
	if err != nil {
		return engine.Image{}, plain(err)
	}
	// Docker's own store gives an image a repository digest when it is pulled or pushed. Containerd's gives one to all.
	built := len(got.RepoDigests) == 0
	if !built {
		if built, err = e.recordedAsBuilt(ctx, got.ID); err != nil {
			return engine.Image{}, fmt.Errorf("asking Docker where image %s came from: %w", ref, err)
		}
	}
	if !built {
		return engine.Image{}, engine.ErrNotFound
	}
	return engine.Image{ID: got.ID, Architecture: got.Architecture, Tagged: got.Metadata.LastTagTime}, nil
}

// recordedAsBuilt makes its own request, since the client library speaks only older versions of the API.
func (e *Engine) recordedAsBuilt(ctx context.Context, id string) (bool, error) {
	ping, err := e.api().Ping(ctx)
	if err != nil || versions.LessThan(ping.APIVersion, identityAPI) {
		return false, err
	}
	location := url.URL{Scheme: "http", Host: client.DummyHost, Path: "/v" + identityAPI + "/images/" + id + "/json"}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return false, err
	}
	reply, err := e.api().HTTPClient().Do(request)
	if err != nil {
		return false, err
	}
	defer reply.Body.Close()
	// A refusal has no identity, and so counts as a no.
	var got struct {
		Identity struct{ Build, Pull []json.RawMessage }
	}
	err = json.NewDecoder(reply.Body).Decode(&got)
	return len(got.Identity.Build) > 0 && len(got.Identity.Pull) == 0, err
}
