package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/keymutex"

	"wherry.dev/wherry/internal/wake"
	"wherry.dev/wherry/nodeagent/network/catalog"
	"wherry.dev/wherry/nodeagent/network/dns"
	"wherry.dev/wherry/nodeagent/network/firewall"
	"wherry.dev/wherry/nodeagent/network/podlink"
	"wherry.dev/wherry/nodeagent/network/proxy"
)

var (
	errStarting  = errors.New("the Service rules are not in place yet")
	errNoPodCIDR = errors.New("the node has no pod range yet")
	errStopped   = errors.New("the node's network has stopped")
)

// Network is the network of one node. Its methods may be called concurrently.
type Network struct {
	opts     Options
	links    *podlink.Links
	catalog  *catalog.Catalog
	proxy    *proxy.Proxy
	firewall firewall.Firewall
	podLocks keymutex.KeyMutex

	// wake asks Run for a pass, and disturbed for one that also checks the host.
	// moved asks for such a check at once, because nodes have come, gone or moved.
	wake, disturbed, moved      wake.Signal
	released                    chan struct{}
	tableTouched, policiesStale atomic.Bool
	// usedGroups holds the names of the groups of peers that the rules of NetworkPolicies were made from.
	usedGroups sync.Map

	mu       sync.Mutex
	podCIDR  netip.Prefix
	rulesErr error
	changed  chan struct{}
	// nextPass are the callers who wait for the result of a pass that has not begun.
	nextPass []chan<- error
}

// New registers with the informers and reads the pods' links from the kernel. It changes nothing.
func New(opts Options) (*Network, error) {
	if err := opts.Cluster.Validate(); err != nil {
		return nil, err
	}
	if !opts.NodeIP.Is4() {
		return nil, fmt.Errorf("the node's address %s is not IPv4, and IPv6 is not supported", opts.NodeIP)
	}
	n := &Network{
		opts:      opts,
		firewall:  firewall.Firewall{PodLinks: podlink.Prefix, PodCIDR: opts.Cluster.PodCIDR, ExposedMark: proxy.ExposedMark},
		podLocks:  keymutex.NewHashed(256),
		wake:      wake.New(),
		disturbed: wake.New(),
		moved:     wake.New(),
		released:  make(chan struct{}),
		rulesErr:  errStarting,
		changed:   make(chan struct{}),
	}
	var err error
	if n.links, err = podlink.Load(opts.NodeIP); err != nil {
		return nil, err
	}
	if n.catalog, err = catalog.New(opts.Services.Informer(), opts.EndpointSlices.Informer(), n.wake.Raise); err != nil {
		return nil, err
	}
	n.proxy = proxy.New(proxy.Options{
		NodeName: opts.NodeName, Cluster: opts.Cluster, Catalog: n.catalog, Events: opts.Events, TableChanged: n.tableChanged,
		Address: opts.ProxyAddress,
	})
	n.policiesStale.Store(true)
	return n, errors.Join(n.watchNodes(), n.watchPolicies())
}

// Status returns nil once the rules are in and the pod range is known, or else why the node is not
// Ready. The channel is closed when the answer changes.
func (n *Network) Status() (changed <-chan struct{}, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.rulesErr == nil && !n.podCIDR.IsValid() {
		return n.changed, errNoPodCIDR
	}
	if pods := n.opts.Cluster.PodCIDR; n.rulesErr == nil && (!pods.Contains(n.podCIDR.Addr()) || n.podCIDR.Bits() < pods.Bits()) {
		return n.changed, fmt.Errorf("the node's pod range %s is outside the cluster's, %s", n.podCIDR, pods)
	}
	return n.changed, n.rulesErr
}

// Release lets Run write the first rules, and waits for them. Status says how that went. Until then another part
// can take its ports first.
func (n *Network) Release(ctx context.Context) {
	close(n.released)
	_, _ = n.awaitReady(ctx)
}

// Catalog is the node's view of Services.
func (n *Network) Catalog() *catalog.Catalog { return n.catalog }

// SetPodCIDR gives the node its range of pod addresses.
func (n *Network) SetPodCIDR(prefix netip.Prefix) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.podCIDR != prefix {
		n.podCIDR = prefix
		n.announce()
	}
}

func (n *Network) setRulesErr(err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if fmt.Sprint(err) != fmt.Sprint(n.rulesErr) {
		n.rulesErr = err
		n.announce()
	}
}

func (n *Network) announce() {
	close(n.changed)
	n.changed = make(chan struct{})
}

// awaitReady returns the pod range once the network is ready. It waits out the start, but not a fault.
func (n *Network) awaitReady(ctx context.Context) (netip.Prefix, error) {
	for {
		changed, err := n.Status()
		if !errors.Is(err, errStarting) && !errors.Is(err, errNoPodCIDR) {
			n.mu.Lock()
			defer n.mu.Unlock()
			return n.podCIDR, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return netip.Prefix{}, fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

// Attach gives the pod an eth0 and its host ports, and returns its address. It waits for the pod range
// and the first rules. Attaching the same namespace again changes nothing, so call it for adopted
// pods too; a new namespace under the same UID replaces the old one. If only a host port fails, the
// link stays, for the next Attach or for Detach.
func (n *Network) Attach(ctx context.Context, pod Pod) (netip.Addr, error) {
	podCIDR, err := n.awaitReady(ctx)
	if err != nil {
		return netip.Addr{}, err
	}
	link := podlink.Name(pod.UID)
	defer n.lock(link)()
	addr, err := n.links.Attach(link, pod.NetNS, podCIDR)
	if err != nil {
		return netip.Addr{}, err
	}
	var hostPorts []proxy.HostPort
	for _, h := range pod.HostPorts {
		hostPorts = append(hostPorts, proxy.HostPort(h))
	}
	changed, err := n.proxy.SetHostPorts(link, addr, hostPorts)
	// The pod's containers start only when its policies are in force.
	if n.policiesStale.Store(true); changed || n.hasPolicies() {
		err = errors.Join(err, n.awaitPass(ctx))
	}
	if err != nil {
		return netip.Addr{}, err
	}
	return addr, nil
}

// Detach removes the pod's link and host ports. A pod that has none is success.
func (n *Network) Detach(uid types.UID) error {
	link := podlink.Name(uid)
	defer n.lock(link)()
	return n.detach(link)
}

func (n *Network) detach(link string) error {
	// The link goes first, so that host ports adopted in the meantime cannot outlive it.
	if err := n.links.Detach(link); err != nil {
		return err
	}
	changed, err := n.proxy.SetHostPorts(link, netip.Addr{}, nil)
	if changed || n.hasPolicies() {
		n.policiesChanged()
	}
	return err
}

// Address returns the address of an attached pod, one attached by an earlier agent included.
func (n *Network) Address(uid types.UID) (netip.Addr, bool) {
	return n.links.Address(podlink.Name(uid))
}

// namespaceAt returns that of this node's pod with an address, or "". It goes by the links, since a new pod asks
// for names before its status has an address.
func (n *Network) namespaceAt(addr netip.Addr) string {
	own, _ := n.opts.OwnPods.Lister().List(labels.Everything()) // A cache cannot fail.
	for _, pod := range own {
		if has, ok := n.Address(pod.UID); ok && has == addr {
			return pod.Namespace
		}
	}
	return ""
}

// Prune detaches every pod that an earlier agent attached and that is not among the live ones.
// It leaves alone pods attached since New, so it may run beside Attach.
func (n *Network) Prune(live []types.UID) error {
	keep := map[string]bool{}
	for _, uid := range live {
		keep[podlink.Name(uid)] = true
	}
	var errs []error
	for _, link := range n.links.Inherited() {
		unlock := n.lock(link)
		if !keep[link] && slices.Contains(n.links.Inherited(), link) {
			errs = append(errs, n.detach(link))
		}
		unlock()
	}
	return errors.Join(errs...)
}

func (n *Network) lock(link string) (unlock func()) {
	n.podLocks.LockKey(link)
	return func() { _ = n.podLocks.UnlockKey(link) }
}

// HostResolver returns what a pod with dnsPolicy Default gets: the host's search list and options, and
// name servers that the pod can reach. If there are none, it says so and still returns the rest.
func HostResolver(hostNetwork bool) (dns.Resolver, error) {
	resolver, err := dns.PodResolver(dns.HostFile, dns.ResolvedFile)
	if err != nil && hostNetwork { // Such a pod can use a server on loopback.
		return dns.ReadResolver(dns.HostFile)
	}
	return resolver, err
}
