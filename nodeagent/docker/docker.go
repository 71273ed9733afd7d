// Package docker implements package engine on Docker Engine. Docker's types go no further than this package.
package docker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/events"
	"github.com/moby/moby/client"
	"github.com/moby/moby/client/pkg/versions"
	"go.opentelemetry.io/otel/trace/noop"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
)

// Every call but a stream has a deadline, so that a hung Docker is reported instead of waited for.
const (
	pingTimeout   = 5 * time.Second
	readTimeout   = 30 * time.Second
	changeTimeout = 2 * time.Minute
)

const (
	oldestAPI            = "1.41"
	recursiveReadOnlyAPI = "1.44"

	containerdRoot = "/var/lib/containerd"
)

// Options says which Docker to use, and as whom.
type Options struct {
	// Host is Docker's address. Empty means DOCKER_HOST, or else the usual socket.
	Host string
	// Owner marks the containers that the Engine makes. It sees no others.
	Owner string
	// LogFileBytes and LogFiles bound each container's log. Zero means 10 MiB and 5.
	LogFileBytes int64
	LogFiles     int
}

// Engine is a connection to Docker.
type Engine struct {
	opts   Options
	client atomic.Pointer[client.Client]
	limits hostLimits
	turns  turns

	// transport carries the requests that bypass the client.
	transport *http.Transport

	kernelLog func() []byte

	sandboxMu      sync.Mutex
	sandboxImageID string
}

// Connect reaches Docker, or says what to do about it.
func Connect(ctx context.Context, opts Options) (*Engine, error) {
	if opts.LogFileBytes == 0 {
		opts.LogFileBytes = 10 << 20
	}
	if opts.LogFiles == 0 {
		opts.LogFiles = 5
	}
	e := &Engine{opts: opts, limits: readHostLimits(), turns: newTurns(turnsPerCore * max(runtime.NumCPU(), 2)), kernelLog: readKernelLog}
	e.transport = e.newTransport()
	if err := e.dial(ctx); err != nil {
		return nil, err
	}
	return e, nil
}

// dial makes a new client, since a client agrees on an API version only once and Docker may have been replaced.
func (e *Engine) dial(ctx context.Context) error {
	opts := []client.Opt{client.WithHostFromEnv(), client.WithTraceProvider(noop.NewTracerProvider())}
	if e.opts.Host != "" {
		opts = append(opts, client.WithHost(e.opts.Host))
	}
	c, err := client.New(opts...)
	if err != nil {
		return fmt.Errorf("DOCKER_HOST is not a Docker address: %w", err)
	}
	if !strings.HasPrefix(c.DaemonHost(), "unix://") {
		return fmt.Errorf("pods need the Docker of this host, but DOCKER_HOST is %s: unset it, or name a unix:// socket", c.DaemonHost())
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	ping, err := c.Ping(ctx, client.PingOptions{NegotiateAPIVersion: true})
	// The client has an oldest version of its own, below which it returns both the version and an error.
	tooOld := versions.LessThan(ping.APIVersion, oldestAPI) && (err == nil || ping.APIVersion != "")
	switch {
	case tooOld:
		c.Close()
		return fmt.Errorf("the Docker at %s is too old (API %s): upgrade it to 20.10 or later", c.DaemonHost(), ping.APIVersion)
	case err != nil:
		c.Close()
		return fmt.Errorf("no Docker answers at %s: install and start it (systemctl start docker), or set DOCKER_HOST", c.DaemonHost())
	}
	if old := e.client.Swap(c); old != nil {
		old.Close()
		e.transport.CloseIdleConnections()
	}
	return nil
}

func (e *Engine) api() *client.Client { return e.client.Load() }

func (e *Engine) speaks(version string) bool {
	return !versions.LessThan(e.api().ClientVersion(), version)
}

// Close drops idle connections.
func (e *Engine) Close() error {
	e.transport.CloseIdleConnections()
	return e.api().Close()
}

// Info describes Docker and its host.
func (e *Engine) Info(ctx context.Context) (engine.Info, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	got, err := e.api().Info(ctx, client.InfoOptions{})
	if err != nil {
		return engine.Info{}, fmt.Errorf("asking Docker about itself: %w", err)
	}
	info := got.Info
	has := func(option string) bool {
		return slices.ContainsFunc(info.SecurityOptions, func(s string) bool { return strings.HasPrefix(s, "name="+option) })
	}
	// Either would put the pods' processes and files out of reach of the network and volumes that the agent makes.
	if has("rootless") || has("userns") {
		return engine.Info{}, errors.New("this Docker is rootless or remaps users: set DOCKER_HOST to one that runs as root without userns-remap")
	}
	if strings.Contains(info.OperatingSystem, "Docker Desktop") {
		return engine.Info{}, errors.New("this is Docker Desktop, whose containers run in a virtual machine: set DOCKER_HOST to a Docker Engine on this host")
	}
	// With the containerd image store, images lie under containerd's root, which Docker does not report.
	imageDir := info.DockerRootDir
	if _, err := os.Stat(containerdRoot); err == nil && slices.Contains(info.DriverStatus, [2]string{"driver-type", "io.containerd.snapshotter.v1"}) {
		imageDir = containerdRoot
	}
	return engine.Info{
		Name: "docker", Version: info.ServerVersion, OS: info.OperatingSystem, Kernel: info.KernelVersion,
		ImageDir: imageDir, LogDir: info.DockerRootDir,
		AppArmor: has("apparmor"), SELinux: has("selinux"),
		RecursiveReadOnly: e.speaks(recursiveReadOnlyAPI) && kernelAtLeast(info.KernelVersion, 5, 12),
	}, nil
}

func kernelAtLeast(release string, major, minor int) bool {
	var a, b int
	_, err := fmt.Sscanf(release, "%d.%d", &a, &b)
	return err == nil && (a > major || a == major && b >= minor)
}

// Subscribe implements engine.EventSource.
func (e *Engine) Subscribe(ctx context.Context) (<-chan types.UID, <-chan error) {
	pods, failed := make(chan types.UID), make(chan error, 1)
	if err := e.dial(ctx); err != nil {
		failed <- err
		return pods, failed
	}
	filter := e.ownedBy("")
	filter.Add("type", string(events.ContainerEventType))
	for _, action := range []events.Action{events.ActionCreate, events.ActionStart, events.ActionDie, events.ActionPause, events.ActionDestroy} {
		filter.Add("event", string(action))
	}
	// Docker answers just before it begins to listen. Asking for the last second covers that gap.
	since := strconv.FormatInt(time.Now().Unix()-1, 10)
	stream := e.api().Events(ctx, client.EventsListOptions{Filters: filter, Since: since})
	go func() {
		for {
			select {
			case err := <-stream.Err:
				failed <- fmt.Errorf("following Docker's events: %w", err)
				return
			case m := <-stream.Messages:
				if uid, ok := podOf(m.Actor.Attributes); ok {
					select {
					case pods <- uid:
					case <-ctx.Done():
					}
				}
			}
		}
	}()
	return pods, failed
}

// plain returns Docker's complaint without its preamble, and as engine.ErrNotFound if that is what it means.
func plain(err error) error {
	if err == nil {
		return nil
	}
	return daemonError{err}
}

type daemonError struct{ error }

func (e daemonError) Error() string {
	// When an attach or an exec is refused, the preamble is in the middle.
	return strings.Replace(e.error.Error(), "Error response from daemon: ", "", 1)
}

func (e daemonError) Unwrap() error { return e.error }

func (e daemonError) Is(target error) bool {
	return target == engine.ErrNotFound && cerrdefs.IsNotFound(e.error)
}
