package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/docker"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/images"
	"wherry.dev/wherry/nodeagent/network"
	"wherry.dev/wherry/nodeagent/pods"
)

// resetGrace is how long a container may take to stop, so that a database whose volume stays can close it.
const resetGrace = 10 * time.Second

// Remains are what a stopped agent has left on its host.
type Remains struct {
	Containers []engine.Summary
	// Shared is set if containers of another data folder are there too. The network then stays, for them.
	Shared bool

	dir    string
	engine *docker.Engine
}

// FindRemains looks for what belongs to the agent's folder. If that is gone, whatever an agent has made does.
// The caller must close the result.
func FindRemains(ctx context.Context, dir string) (*Remains, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("removing pods needs root: use sudo")
	}
	if runs, err := network.AgentRuns(); err != nil || runs {
		return nil, cmp.Or(err, errors.New("a wherry with another data folder is running on this host: stop it, and give its --data-dir"))
	}
	own, err := os.ReadFile(filepath.Join(dir, identityFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	r := &Remains{dir: dir}
	// The table of mounts has the real path.
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		r.dir = resolved
	}
	if r.engine, err = docker.Connect(ctx, docker.Options{}); err != nil {
		return nil, err
	}
	owned, err := r.engine.ListByOwner(ctx)
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	for owner, containers := range owned {
		if len(own) == 0 || owner == string(own) {
			r.Containers = append(r.Containers, containers...)
		} else {
			r.Shared = true
		}
	}
	return r, nil
}

// Close drops the connection to Docker.
func (r *Remains) Close() error { return r.engine.Close() }

func (r *Remains) removeContainers(ctx context.Context) error {
	var removing errgroup.Group
	for _, c := range r.Containers {
		removing.Go(func() error {
			_ = r.engine.Stop(ctx, c.ID, resetGrace) // Removing kills what is left.
			return r.engine.Remove(ctx, c.ID)
		})
	}
	return removing.Wait()
}

// RemoveContainers removes only the containers of the stopped agent that has a folder, if one ever ran there.
func RemoveContainers(ctx context.Context, dir string) error {
	if _, err := os.Stat(filepath.Join(dir, identityFile)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	r, err := FindRemains(ctx, dir)
	if err != nil {
		return err
	}
	return errors.Join(r.removeContainers(ctx), r.Close())
}

// Remove can be repeated if it is cut short. It returns what it has left on purpose, other than the data of volumes.
func (r *Remains) Remove(ctx context.Context) (left []string, err error) {
	if err := r.removeContainers(ctx); err != nil {
		return nil, fmt.Errorf("removing containers: %w", err)
	}
	var uids []types.UID
	for _, c := range r.Containers {
		uids = append(uids, c.PodUID)
	}
	if err := pods.RemoveFiles(filepath.Join(r.dir, podsDir), logDir, uids); err != nil {
		return nil, fmt.Errorf("removing the files of pods: %w", err)
	}
	pulled, err := images.Open(r.engine, filepath.Join(r.dir, imagesFile), "")
	if err == nil {
		// Docker keeps any image that another container uses.
		err = pulled.CleanUp(ctx, time.Now(), nil, func() bool { return false })
	}
	if err != nil {
		return nil, fmt.Errorf("removing pulled images: %w", err)
	}
	if r.Shared {
		return []string{"The pod network stays, for the containers of another data folder. Reset that one too."}, nil
	}
	turnedForwardingOn, err := network.Remove(ctx)
	if turnedForwardingOn {
		left = append(left, "IP forwarding stays on, with a FORWARD policy of DROP, since Docker may rely on it by now.")
	}
	return left, errors.Join(err, r.engine.RemoveSandboxImages(ctx))
}
