package docker

import (
	"context"

	"wherry.dev/wherry/nodeagent/engine"
)

// BuiltImage implements engine.Images.
func (e *Engine) BuiltImage(ctx context.Context, ref string) (engine.Image, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.api().ImageInspect(ctx, ref)
	if err != nil {
		return engine.Image{}, plain(err)
	}
	// Docker's own store gives an image a repository digest when it is pulled or pushed. Containerd's gives one to all,
	// and tells where an image came from only since API 1.53.
	recordedAsBuilt := got.Identity != nil && len(got.Identity.Build) > 0 && len(got.Identity.Pull) == 0
	if len(got.RepoDigests) > 0 && !recordedAsBuilt {
		return engine.Image{}, engine.ErrNotFound
	}
	return engine.Image{ID: got.ID, Architecture: got.Architecture, Tagged: got.Metadata.LastTagTime}, nil
}
