package nodeagent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"wherry.dev/wherry/nodeagent/docker"
)

// RemoveContainers removes the containers of the agent that has a folder, which must not be running.
func RemoveContainers(ctx context.Context, dir string) error {
	owner, err := os.ReadFile(filepath.Join(dir, identityFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	e, err := docker.Connect(ctx, docker.Options{Owner: string(owner)})
	if err != nil {
		return err
	}
	defer e.Close()
	containers, err := e.List(ctx, "")
	for _, container := range containers {
		err = errors.Join(err, e.Remove(ctx, container.ID))
	}
	return err
}
