// Package engine is what the node agent needs of a container engine, in terms that belong to no engine,
// and the generator that turns an engine's events into wake-ups for pods.
package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// ErrNotFound says that a container or an image does not exist.
var ErrNotFound = errors.New("not found")

// ErrNotStarted says that the engine did not take a command, so that the fault is not the command's.
var ErrNotStarted = errors.New("the command was not started")

// Containers runs the containers of one node, and sees no others.
// "Already started", "already stopped" and "already gone" are success.
type Containers interface {
	// List returns the containers and sandboxes of a pod, or of all pods if the UID is empty.
	List(ctx context.Context, pod types.UID) ([]Summary, error)
	Inspect(ctx context.Context, id string) (Container, error)
	CreateSandbox(ctx context.Context, spec SandboxSpec) (id string, err error)
	// Create warns of the settings that the host cannot enforce.
	Create(ctx context.Context, spec Spec) (id string, warnings []string, err error)
	Start(ctx context.Context, id string) error
	// Stop sends the stop signal, and KILL when the grace period ends.
	Stop(ctx context.Context, id string, grace time.Duration) error
	Resume(ctx context.Context, id string) error
	Resize(ctx context.Context, id string, to Resources) error
	// Remove kills the container if it runs.
	Remove(ctx context.Context, id string) error
	// WrittenBytes measures a container's writable layer, which takes a walk over its files.
	WrittenBytes(ctx context.Context, id string) (int64, error)
}

// Streams reaches into containers.
type Streams interface {
	// Exec returns an ExitError if the command ran and failed.
	Exec(ctx context.Context, id string, command Command) error
	Attach(ctx context.Context, id string, stdio Stdio) error
	Logs(ctx context.Context, id string, opts LogOptions, stdout, stderr io.Writer) error
}

// Images is the engine's image store, which Wherry shares with the host's other users.
type Images interface {
	Image(ctx context.Context, ref string) (Image, error)
	// Pull calls progress with the bytes downloaded and the bytes known so far to be needed.
	Pull(ctx context.Context, ref string, auth Credential, progress func(done, total int64)) error
	// RemoveImage fails if any container uses the image.
	RemoveImage(ctx context.Context, ref string) error

	// BuiltImage returns ErrNotFound for an image that may have come from a registry.
	BuiltImage(ctx context.Context, ref string) (Image, error)
	Save(ctx context.Context, id string) (archive io.ReadCloser, err error)
	// Load takes what another engine saved, if it is the image that has the digest as its id there. It sets no name but ref.
	Load(ctx context.Context, archive io.Reader, digest, ref string) error
}

// Info describes an engine and its host.
type Info struct {
	Name, Version string
	OS, Kernel    string
	// ImageDir is a folder on the file system that holds images and writable layers, and LogDir on that of logs.
	ImageDir, LogDir  string
	AppArmor, SELinux bool
	RecursiveReadOnly bool
}

// Meta ties a container to its pod. The engine stores it, so it outlives the agent.
type Meta struct {
	PodUID    types.UID
	Namespace string
	Pod       string
	// Name is the container's name in the pod. A sandbox has none.
	Name string
	// Attempt counts restarts. It orders containers, since clocks step.
	Attempt int32
	// Crashes counts the short-lived attempts just before this one.
	Crashes int32
	// Sandbox is the id of the sandbox that the container joins.
	Sandbox string
	// Image is spelled as in the pod.
	Image string
	// ImageID names the image in the engine's store, and ImageDigest in its registry if it has one.
	ImageID, ImageDigest string
}

// IsSandbox tells a sandbox from a pod's own containers.
func (m Meta) IsSandbox() bool { return m.Name == "" }

// State is the stage of a container's life.
type State string

// A container passes through these states once, in this order.
const (
	Created State = "created"
	Running State = "running"
	Exited  State = "exited"
)

// Summary is what a listing tells of a container.
type Summary struct {
	ID     string
	PodUID types.UID
	State  State
	Paused bool
}

// Container is one attempt at running a pod's container, or a sandbox.
type Container struct {
	Meta
	ID                    string
	State                 State
	Paused                bool
	PID                   int
	StartedAt, FinishedAt time.Time
	ExitCode              int32
	OOMKilled             bool
	// StartError says why the process never ran. Such a container counts as exited.
	StartError string
	LogPath    string
}

// NetNS is the path of a running container's network namespace.
func (c Container) NetNS() string { return fmt.Sprintf("/proc/%d/ns/net", c.PID) }

// Image is an image in the engine's store.
type Image struct {
	ID string
	// Digest is repository@digest, or empty for an image that was never in a registry.
	Digest string
	Tags   []string
	User   string
	Size   int64
	// Architecture and Tagged, when it was last given a name, are known only of built images.
	Architecture string
	Tagged       time.Time
}

// Credential opens a registry. The zero value is anonymous.
type Credential struct {
	Username, Password, IdentityToken string
}

// Stdio is the caller's end of a process's streams. Any of them may be nil.
type Stdio struct {
	In       io.Reader
	Out, Err io.Writer
	TTY      bool
	Resize   <-chan TerminalSize
}

// TerminalSize is measured in characters.
type TerminalSize struct{ Width, Height uint16 }

// Command is a process to run in a container.
type Command struct {
	Args []string
	Stdio
	// KillOnCancel ends the process with the caller's context. Otherwise it runs on.
	KillOnCancel bool
}

// ExitError is the status of a command that failed.
type ExitError int

func (e ExitError) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// LogOptions selects from a container's log. The zero value is all of it.
type LogOptions struct {
	Follow, Timestamps bool
	Since              time.Time
	TailLines          *int64
}
