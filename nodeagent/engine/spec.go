package engine

import (
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Namespaces says which kernel namespaces a pod shares with the host, or within itself.
type Namespaces struct {
	HostNetwork, HostIPC, HostPID bool
	SharedPID                     bool
}

// SandboxSpec describes the idle container that holds a pod's namespaces. Its network has only loopback.
type SandboxSpec struct {
	Meta
	Namespaces
	Hostname    string
	Sysctls     map[string]string
	Runtime     string
	OOMScoreAdj int
}

// Spec describes a container.
type Spec struct {
	Meta
	Namespaces
	// PIDOf is the id of a container whose processes this one sees.
	PIDOf string

	// Command replaces the image's entrypoint and arguments; Args only its arguments.
	Command, Args []string
	// Env holds NAME=value.
	Env        []string
	WorkingDir string

	Stdin, StdinOnce, TTY bool

	StopSignal string
	// StopGrace applies when the engine stops the container on its own, as when the host shuts down.
	StopGrace time.Duration

	Mounts      []Mount
	Resources   Resources
	Security    Security
	Runtime     string
	OOMScoreAdj int
}

// Mount binds a path of the host into a container.
type Mount struct {
	Source, Target    string
	ReadOnly          bool
	RecursiveReadOnly bool
	Propagation       corev1.MountPropagationMode
}

// CPUPeriod is the span, in microseconds, over which a CPU quota applies.
const CPUPeriod = 100_000

// Resources are cgroup settings. Zero means no limit.
type Resources struct {
	CPUShares   int64
	CPUQuota    int64
	MemoryBytes int64
}

// Unconfined switches off a seccomp or AppArmor profile.
const Unconfined = "unconfined"

// Security confines a container. The zero value leaves all to the image and to the engine's defaults.
type Security struct {
	// User is user or user:group.
	User              string
	Groups            []int64
	AddCaps, DropCaps []string
	Privileged        bool
	ReadOnlyRoot      bool
	NoNewPrivileges   bool
	// Seccomp is a profile in JSON, or Unconfined.
	Seccomp string
	// AppArmor is the name of a loaded profile, or Unconfined.
	AppArmor string
	SELinux  corev1.SELinuxOptions
}
