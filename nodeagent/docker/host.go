package docker

import (
	"context"
	"errors"
	"strings"

	"github.com/moby/moby/client"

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
	got, err := e.api().Info(ctx, client.InfoOptions{})
	info := got.Info
	return Traits{LiveRestore: info.LiveRestoreEnabled, LimitsMemory: info.MemoryLimit, LimitsCPU: info.CPUCfsQuota}, plain(err)
}

// ListByOwner returns the containers that any agent has made on this host.
func (e *Engine) ListByOwner(ctx context.Context) (map[string][]engine.Summary, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, err := e.api().ContainerList(ctx, client.ContainerListOptions{All: true, Filters: client.Filters{}.Add("label", OwnerLabel)})
	owned := map[string][]engine.Summary{}
	for _, c := range list.Items {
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
	list, err := e.api().ImageList(listing, client.ImageListOptions{Filters: client.Filters{}.Add("reference", SandboxRepository)})
	for _, img := range list.Items {
		for _, tag := range img.RepoTags {
			if strings.HasPrefix(tag, SandboxRepository+":") {
				err = errors.Join(err, e.RemoveImage(ctx, tag))
			}
		}
	}
	return err
}
