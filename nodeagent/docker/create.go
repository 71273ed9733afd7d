package docker

import (
	"context"
	"fmt"
	"strconv"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/mount"
	"github.com/moby/moby/client"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/nodeagent/engine"
)

// leastMemory is the lowest limit that Docker accepts.
const leastMemory = 6 << 20

// Create implements engine.Containers.
func (e *Engine) Create(ctx context.Context, spec engine.Spec) (string, []string, error) {
	config := &container.Config{
		Image: spec.ImageID, Labels: e.labels(spec.Meta),
		Entrypoint: nilIfEmpty(spec.Command), Cmd: nilIfEmpty(spec.Args),
		Env: spec.Env, WorkingDir: spec.WorkingDir, User: spec.Security.User,
		OpenStdin: spec.Stdin, StdinOnce: spec.StdinOnce, Tty: spec.TTY,
		StopSignal: spec.StopSignal, StopTimeout: seconds(spec.StopGrace),
		Healthcheck: &container.HealthConfig{Test: []string{"NONE"}},
	}
	host := &container.HostConfig{
		Resources:   resourcesOf(spec.Resources),
		OomScoreAdj: max(spec.OOMScoreAdj, e.limits.leastOOMScoreAdj),
		Runtime:     spec.Runtime,
		Init:        new(false),
		LogConfig: container.LogConfig{Type: "json-file", Config: map[string]string{
			"max-size": strconv.FormatInt(e.opts.LogFileBytes, 10),
			"max-file": strconv.Itoa(e.opts.LogFiles),
		}},
	}
	// Docker's own default went from a million to a thousand in version 29.
	host.Ulimits = []*container.Ulimit{{Name: "nofile", Soft: e.limits.openFiles, Hard: e.limits.openFiles}}
	join(host, spec)
	confine(host, spec.Security)
	for _, m := range spec.Mounts {
		// Docker may have been downgraded since the pod was admitted, and would then leave the sub-mounts writable.
		if m.RecursiveReadOnly && !e.speaks(recursiveReadOnlyAPI) {
			return "", nil, fmt.Errorf("mounting %s: recursiveReadOnly needs Docker 25 or later", m.Target)
		}
		host.Mounts = append(host.Mounts, mountOf(m))
	}
	return e.create(ctx, spec.Meta, config, host)
}

func (e *Engine) create(ctx context.Context, meta engine.Meta, config *container.Config, host *container.HostConfig) (string, []string, error) {
	var created client.ContainerCreateResult
	inTurn := e.turns.take
	if meta.IsSandbox() {
		inTurn = e.turns.takeAsNewcomer
	}
	err := inTurn(ctx, func(ctx context.Context) (err error) {
		created, err = e.api().ContainerCreate(ctx, client.ContainerCreateOptions{Name: nameOf(meta), Config: config, HostConfig: host})
		return err
	})
	return created.ID, created.Warnings, plain(err)
}

// nilIfEmpty matters because an empty entrypoint, unlike a missing one, suppresses the image's.
func nilIfEmpty(args []string) []string {
	if len(args) == 0 {
		return nil
	}
	return args
}

func join(host *container.HostConfig, spec engine.Spec) {
	sandbox := "container:" + spec.Sandbox
	host.NetworkMode, host.IpcMode = container.NetworkMode(sandbox), container.IpcMode(sandbox)
	if spec.HostNetwork {
		host.NetworkMode, host.UTSMode = "host", "host"
	}
	if spec.HostIPC {
		host.IpcMode = container.IPCModeHost
	}
	switch {
	case spec.HostPID:
		host.PidMode = "host"
	case spec.SharedPID:
		host.PidMode = container.PidMode(sandbox)
	case spec.PIDOf != "":
		host.PidMode = container.PidMode("container:" + spec.PIDOf)
	}
}

func confine(host *container.HostConfig, s engine.Security) {
	host.Privileged, host.ReadonlyRootfs = s.Privileged, s.ReadOnlyRoot
	host.CapAdd, host.CapDrop = s.AddCaps, s.DropCaps
	for _, gid := range s.Groups {
		host.GroupAdd = append(host.GroupAdd, strconv.FormatInt(gid, 10))
	}
	if s.NoNewPrivileges {
		host.SecurityOpt = append(host.SecurityOpt, "no-new-privileges")
	}
	for _, opt := range [][2]string{
		{"seccomp=", s.Seccomp}, {"apparmor=", s.AppArmor},
		{"label=user:", s.SELinux.User}, {"label=role:", s.SELinux.Role},
		{"label=type:", s.SELinux.Type}, {"label=level:", s.SELinux.Level},
	} {
		if opt[1] != "" {
			host.SecurityOpt = append(host.SecurityOpt, opt[0]+opt[1])
		}
	}
}

// resourcesOf uses a quota, since Docker refuses NanoCPUs above the host's count of cores.
func resourcesOf(r engine.Resources) container.Resources {
	out := container.Resources{CPUShares: r.CPUShares}
	if r.CPUQuota > 0 {
		out.CPUQuota, out.CPUPeriod = r.CPUQuota, engine.CPUPeriod
	}
	if r.MemoryBytes > 0 {
		// MemorySwap is the sum of both. Left unset, it would grant as much again in swap.
		out.Memory = max(r.MemoryBytes, leastMemory)
		out.MemorySwap = out.Memory
	}
	return out
}

func mountOf(m engine.Mount) mount.Mount {
	// From API 1.44 Docker makes sub-mounts read-only too, which Kubernetes does only on request.
	opts := &mount.BindOptions{
		ReadOnlyNonRecursive:   m.ReadOnly && !m.RecursiveReadOnly,
		ReadOnlyForceRecursive: m.RecursiveReadOnly,
	}
	// None is left unsaid: Docker refuses rprivate for a path that holds its own data, such as /.
	switch m.Propagation {
	case corev1.MountPropagationHostToContainer:
		opts.Propagation = mount.PropagationRSlave
	case corev1.MountPropagationBidirectional:
		opts.Propagation = mount.PropagationRShared
	}
	return mount.Mount{Type: mount.TypeBind, Source: m.Source, Target: m.Target, ReadOnly: m.ReadOnly, BindOptions: opts}
}
