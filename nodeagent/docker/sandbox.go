package docker

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"runtime"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/client"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/sandbox"
)

// SandboxRepository names the image of sandboxes. Its tag follows its content.
const SandboxRepository = "wherry.dev/sandbox"

// CreateSandbox implements engine.Containers.
func (e *Engine) CreateSandbox(ctx context.Context, spec engine.SandboxSpec) (string, error) {
	id, err := e.createSandbox(ctx, spec)
	if errors.Is(err, engine.ErrNotFound) { // Someone removed the image.
		e.sandboxMu.Lock()
		e.sandboxImageID = ""
		e.sandboxMu.Unlock()
		return e.createSandbox(ctx, spec)
	}
	return id, err
}

func (e *Engine) createSandbox(ctx context.Context, spec engine.SandboxSpec) (id string, err error) {
	if spec.ImageID, err = e.SandboxImage(ctx); err != nil {
		return "", err
	}
	config := &container.Config{
		Image: spec.ImageID, Labels: e.labels(spec.Meta), Entrypoint: []string{sandbox.Path}, User: "65535:65535",
		// This skips Docker's network set-up, which is half of a start, and still makes a namespace.
		NetworkDisabled: true, Hostname: spec.Hostname,
	}
	host := &container.HostConfig{
		NetworkMode: "none", IpcMode: container.IPCModeShareable, Sysctls: spec.Sysctls,
		Runtime: spec.Runtime, Init: new(false), LogConfig: container.LogConfig{Type: "none"},
		OomScoreAdj:    max(spec.OOMScoreAdj, e.limits.leastOOMScoreAdj),
		ReadonlyRootfs: true, CapDrop: []string{"ALL"}, SecurityOpt: []string{"no-new-privileges"},
		// The sandbox has no use for its cgroups. On cgroup v1, showing them takes a dozen mounts and a search of all others.
		Tmpfs: map[string]string{"/sys/fs/cgroup": "ro"},
	}
	if !spec.SharedPID && !spec.HostPID {
		// Compiling the filter is a good part of a start, and nothing in the pod can reach this process.
		host.SecurityOpt = append(host.SecurityOpt, "seccomp="+engine.Unconfined)
	}
	id, _, err = e.create(ctx, spec.Meta, config, host)
	return id, err
}

// SandboxImage returns the id of the sandbox image, which it makes if need be.
func (e *Engine) SandboxImage(ctx context.Context) (string, error) {
	e.sandboxMu.Lock()
	defer e.sandboxMu.Unlock()
	if e.sandboxImageID != "" {
		return e.sandboxImageID, nil
	}
	rootFS, err := sandbox.RootFS(runtime.GOARCH)
	if err != nil {
		return "", err
	}
	ref := fmt.Sprintf("%s:%.6x", SandboxRepository, sha256.Sum256(rootFS))
	img, err := e.Image(ctx, ref)
	if errors.Is(err, engine.ErrNotFound) {
		if err = e.importImage(ctx, ref, rootFS); err == nil {
			img, err = e.Image(ctx, ref)
		}
	}
	if err != nil {
		return "", fmt.Errorf("making the sandbox image: %w", err)
	}
	e.sandboxImageID = img.ID
	return img.ID, nil
}

func (e *Engine) importImage(ctx context.Context, ref string, rootFS []byte) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	reply, err := e.api().ImageImport(ctx, client.ImageImportSource{Source: bytes.NewReader(rootFS), SourceName: "-"}, ref, client.ImageImportOptions{})
	if err != nil {
		return plain(err)
	}
	defer reply.Close()
	return readProgress(reply, func(int64, int64) {})
}
