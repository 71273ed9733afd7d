package docker

import (
	"context"
	"errors"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/image"

	"wherry.dev/wherry/nodeagent/engine"
)

// Traits are what an administrator may want to change about a Docker that works.
type Traits struct {
	LiveRestore bool
	// LimitsMemory and LimitsCPU say whether the kernel's cgroups can.
	LimitsMemory, LimitsCPU bool
}

// Traits describes Docker.
func (e *Engine) Traits(ctx context.Context) (Traits, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	info, err := e.api().Info(ctx)
	return Traits{LiveRestore: info.LiveRestoreEnabled, LimitsMemory: info.MemoryLimit, LimitsCPU: info.CPUCfsQuota}, plain(err)
}

// ListByOwner returns the containers that any agent has made on this host.
func (e *Engine) ListByOwner(ctx context.Context) (map[string][]engine.Summary, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, err := e.api().ContainerList(ctx, container.ListOptions{All: true, Filters: filters.NewArgs(filters.Arg("label", OwnerLabel))})
	owned := map[string][]engine.Summary{}
	for _, c := range list {
		if uid, _ := podOf(c.Labels); isOurs(c) {
			owned[c.Labels[OwnerLabel]] = append(owned[c.Labels[OwnerLabel]], engine.Summary{ID: c.ID, PodUID: uid, State: stateOf(c.State)})
		}
	}
	return owned, plain(err)
}

// RemoveSandboxImages removes those of every version.
func (e *Engine) RemoveSandboxImages(ctx context.Context) error {
	listing, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, err := e.api().ImageList(listing, image.ListOptions{Filters: filters.NewArgs(filters.Arg("reference", SandboxRepository))})
	for _, img := range list {
		for _, tag := range img.RepoTags {
			if strings.HasPrefix(tag, SandboxRepository+":") {
				err = errors.Join(err, e.RemoveImage(ctx, tag))
			}
		}
	}
	return err
}
