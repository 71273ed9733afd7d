package nodeagent

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"runtime"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/eviction"
	"wherry.dev/wherry/nodeagent/stats"
)

// DefaultMaxPods is how many pods a node runs unless told otherwise.
const DefaultMaxPods = 110

// mostPods is what a node's range of addresses has room for.
const mostPods = 1<<(32-cluster.NodeCIDRBits) - 6

// Options configures an agent.
type Options struct {
	NodeName string
	NodeIP   netip.Addr
	// DataDir is the agent's own folder.
	DataDir string
	Network cluster.Network
	// Version is shown as the node's kubelet version.
	Version string
	Labels  map[string]string

	// Listener is the agent's port, already bound. Run closes it.
	Listener       net.Listener
	GetCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	ClientCAs      *x509.CertPool

	// OnReady, if set, is called once, when the Node is Ready.
	OnReady func()

	Policy
}

// Policy is what the host's owner may decide about the pods on it. The zero value suits most hosts.
type Policy struct {
	// MaxPods is DefaultMaxPods if zero.
	MaxPods int
	// Reserved is the cpu, memory and ephemeral-storage that is kept for the host's other work.
	Reserved corev1.ResourceList
	// EvictBelow is the memory and ephemeral-storage below which pods are evicted. See eviction.Thresholds.
	EvictBelow corev1.ResourceList
	// AllowedUnsafeSysctls holds names, or prefixes that end in *.
	AllowedUnsafeSysctls []string
	// ProxyAddress, if set, is the only address of the host that takes node ports, load balancers and ingress.
	ProxyAddress netip.Addr
	// DockerConfig is the path of a Docker config.json whose credentials every pod may pull with.
	DockerConfig string
	// LogFileBytes and LogFiles bound each container's log. Zero means 10 MiB and 5.
	LogFileBytes int64
	LogFiles     int
}

// Validate says what is wrong with a policy.
func (p Policy) Validate() error {
	switch {
	case p.MaxPods < 0 || p.MaxPods > mostPods:
		return fmt.Errorf("a node can run at most %d pods, not %d", mostPods, p.MaxPods)
	case p.ProxyAddress.IsValid() && (!p.ProxyAddress.Is4() || p.ProxyAddress.IsLoopback()):
		return fmt.Errorf("node ports cannot be served on %s: it must be an IPv4 address, and not loopback", p.ProxyAddress)
	case p.LogFileBytes < 0 || p.LogFiles < 0 || p.LogFiles == 1:
		return errors.New("a container needs at least two log files, of a positive size")
	}
	check := func(what string, list corev1.ResourceList, known ...corev1.ResourceName) error {
		for _, name := range slices.Sorted(maps.Keys(list)) {
			if amount := list[name]; !slices.Contains(known, name) || amount.Sign() < 0 {
				return fmt.Errorf("%s %s=%s: it must be one of %v, and not negative", what, name, &amount, known)
			}
		}
		return nil
	}
	return cmp.Or(
		check("cannot reserve", p.Reserved, corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage),
		check("cannot evict below", p.EvictBelow, corev1.ResourceMemory, corev1.ResourceEphemeralStorage),
	)
}

func (p Policy) thresholds() eviction.Thresholds {
	return eviction.Thresholds{Memory: uint64(p.EvictBelow.Memory().Value()), Disk: uint64(p.EvictBelow.StorageEphemeral().Value())}
}

// resources returns what the host has, and the part that pods cannot count on.
func (p Policy) resources(disk stats.Disk) (capacity, reserved corev1.ResourceList) {
	bytes := func(n uint64) resource.Quantity { return *resource.NewQuantity(int64(n), resource.BinarySI) }
	count := func(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }
	capacity = corev1.ResourceList{
		corev1.ResourceCPU: count(runtime.NumCPU()), corev1.ResourcePods: count(cmp.Or(p.MaxPods, DefaultMaxPods)),
		corev1.ResourceMemory: bytes(stats.HostMemory().Total),
		// Some file systems report a size that wavers, which would rewrite the Node at each start.
		corev1.ResourceEphemeralStorage: bytes(disk.Capacity >> 20 << 20),
	}
	reserved = corev1.ResourceList{
		corev1.ResourceMemory:           bytes(p.thresholds().MemoryFloor()),
		corev1.ResourceEphemeralStorage: bytes(p.thresholds().DiskFloor(disk.Capacity) >> 20 << 20),
	}
	for name, amount := range p.Reserved {
		sum := reserved[name]
		sum.Add(amount)
		reserved[name] = sum
	}
	return capacity, reserved
}
