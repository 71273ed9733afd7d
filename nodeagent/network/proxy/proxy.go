// Package proxy owns the contents of the nftables table: the rules that lead Services and host ports to
// pods, and the fixed ones that guard and masquerade the pod network.
package proxy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/network/catalog"
	"wherry.dev/wherry/nodeagent/network/nft"
)

// Options are what a Proxy needs.
type Options struct {
	NodeName string
	Cluster  cluster.Network
	Catalog  *catalog.Catalog
	// Address, if set, is the only one of the host's that takes node ports and load balancers' ports.
	Address netip.Addr
	// Events may be nil.
	Events record.EventRecorder
	// TableChanged is told of other programs' changes, as by nft.Open.
	TableChanged func(table string)
}

// An owner is a Service, a pod's link, or, with neither, cluster DNS.
type owner struct {
	service types.NamespacedName
	link    string
}

func (o owner) String() string {
	switch {
	case o.link != "":
		return "a pod's hostPort"
	case o == owner{}:
		return "cluster DNS"
	default:
		return "the Service " + o.service.String()
	}
}

// A part is a group of rules that is replaced whole.
type part int

const (
	nodesPart part = iota
	policiesPart
)

// Proxy keeps the table in step with Services and host ports. Its methods may be called concurrently.
type Proxy struct {
	opts Options

	mu     sync.Mutex
	zone   string
	claims claims
	health map[types.NamespacedName]*healthCheck
	// served is what the table should hold. For the owners that have changed since the last commit,
	// committed is what it does hold.
	served, committed map[owner][]port
	// parts and committedParts are the same for the rules that belong to no port.
	parts, committedParts map[part]nft.Objects
	// waiting says why each of these Services lacks a frontend.
	waiting map[types.NamespacedName]string
	// balanced holds the UIDs of the Services of the built-in load balancer that lack none.
	balanced   map[types.NamespacedName]string
	rebalanced bool
	// conn is nil when the table's contents are unknown.
	conn       *nft.Conn
	staleFlows bool
	closed     bool
}

// New returns a Proxy that writes nothing until Sync.
func New(opts Options) *Proxy {
	opts.Address = cmp.Or(opts.Address, anyAddress)
	return &Proxy{
		balanced:       map[types.NamespacedName]string{},
		rebalanced:     true,
		opts:           opts,
		claims:         claims{network: opts.Cluster, held: map[frontend]claim{}},
		health:         map[types.NamespacedName]*healthCheck{},
		served:         map[owner][]port{},
		committed:      map[owner][]port{},
		parts:          map[part]nft.Objects{},
		committedParts: map[part]nft.Objects{},
		waiting:        map[types.NamespacedName]string{},
	}
}

// AdoptHostPorts takes over, from an earlier agent's table, the host ports of links that have an address.
func (p *Proxy) AdoptHostPorts(address func(link string) (netip.Addr, bool)) {
	// If the table cannot be read it cannot be written either, and Sync says why.
	chains, _ := nft.Chains(nft.TableName)
	// Addresses are read under the lock, or a pod detached meanwhile would get its ports back.
	p.mu.Lock()
	defer p.mu.Unlock()
	found := map[owner][]port{}
	for _, chain := range chains {
		link, h, ok := parseHostPortChain(chain)
		if !ok {
			continue
		}
		if addr, ok := address(link); ok {
			if adopted, err := h.port(link, addr); err == nil {
				found[owner{link: link}] = append(found[owner{link: link}], adopted)
			}
		}
	}
	for o, ports := range found {
		p.stage(o, ports)
	}
}

// SetDNS leads port 53 of the cluster's DNS address to the agent's server, from the next Sync on.
func (p *Proxy) SetDNS(server netip.AddrPort) {
	var ports []port
	for _, protocol := range []corev1.Protocol{corev1.ProtocolUDP, corev1.ProtocolTCP} {
		ports = append(ports, port{
			Name:      "dns/" + strings.ToLower(string(protocol)),
			Protocol:  protocol,
			Frontends: map[frontend]door{{protocol, netip.AddrPortFrom(p.opts.Cluster.DNSAddr(), 53)}: clusterIP},
			Endpoints: []endpoint{{Addr: server, Ready: true, Local: true}},
		})
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stage(owner{}, ports)
}

// SetNodes lets the nodes at these addresses, and no other machine, reach pods, from the next Sync on.
func (p *Proxy) SetNodes(addrs []netip.Addr) { p.setPart(nodesPart, renderNodes(addrs)) }

// SetZone says which zone the node is in, from the next Sync on.
func (p *Proxy) SetZone(ctx context.Context, zone string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.zone == zone {
		return
	}
	p.zone = zone
	for _, o := range slices.Collect(maps.Keys(p.served)) {
		if o.service.Name != "" {
			p.stageService(ctx, o.service, p.opts.Catalog.Service(o.service))
		}
	}
}

// SetPolicies makes these the rules of NetworkPolicies, from the next Sync on.
func (p *Proxy) SetPolicies(rules nft.Objects) { p.setPart(policiesPart, rules) }

func (p *Proxy) setPart(name part, rules nft.Objects) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, pending := p.committedParts[name]; !pending {
		p.committedParts[name] = p.parts[name]
	}
	p.parts[name] = rules
}

// SetHostPorts opens all of a pod's host ports, or none, from the next Sync on. It reports whether
// there is anything to sync.
func (p *Proxy) SetHostPorts(link string, pod netip.Addr, hostPorts []HostPort) (changed bool, err error) {
	var ports []port
	for _, h := range hostPorts {
		wanted, err := h.port(link, pod)
		if err != nil {
			return false, err
		}
		ports = append(ports, wanted)
	}
	o := owner{link: link}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(ports)+len(p.served[o]) == 0 {
		return false, nil
	}
	if refusals := p.stage(o, ports); len(refusals) > 0 {
		p.stage(o, nil)
		return true, fmt.Errorf("opening a hostPort: %w", refusals[0])
	}
	return true, nil
}

// Sync commits, in one transaction, all that has changed in the catalog and the host ports. The first
// call must wait until the catalog is complete, since it replaces the earlier agent's rules.
func (p *Proxy) Sync(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stageServices(ctx, p.opts.Catalog.Changed())
	if p.conn != nil {
		err := p.conn.Update(p.takeChanges())
		if err == nil {
			return nil
		}
		logr.FromContextOrDiscard(ctx).V(1).Info("Replacing the table after a failed update", "reason", err)
	}
	return p.replace()
}

// stage records what an owner wants, less the frontends that it cannot have.
func (p *Proxy) stage(o owner, ports []port) (refusals []error) {
	old := p.served[o]
	if _, pending := p.committed[o]; !pending {
		p.committed[o] = old
	}
	if p.served[o], refusals = p.claims.take(o, old, ports); len(ports) == 0 {
		delete(p.served, o)
	}
	return refusals
}

// takeChanges returns the part of the table that has been staged since the last call, as it was and as it should be.
func (p *Proxy) takeChanges() (before, after nft.Objects) {
	var old, want []port
	for o, ports := range p.committed {
		old, want = append(old, ports...), append(want, p.served[o]...)
		p.staleFlows = p.staleFlows || udpChanged(ports, p.served[o])
	}
	clear(p.committed)
	before, after = render(p.opts.Cluster, old), render(p.opts.Cluster, want)
	for name, rules := range p.committedParts {
		before.Add(rules)
		after.Add(p.parts[name])
	}
	clear(p.committedParts)
	return before, after
}

func (p *Proxy) replace() error {
	p.disconnect()
	conn, err := nft.Open(p.opts.TableChanged)
	if err != nil {
		return err
	}
	want := render(p.opts.Cluster, slices.Concat(slices.Collect(maps.Values(p.served))...))
	want.Add(renderBase(p.opts.Cluster))
	for _, rules := range p.parts {
		want.Add(rules)
	}
	clear(p.committedParts)
	if err := conn.Replace(want); err != nil {
		conn.Close()
		return err
	}
	p.conn, p.committed, p.staleFlows = conn, map[owner][]port{}, true
	return nil
}

func (p *Proxy) disconnect() {
	if p.conn != nil {
		p.conn.Close()
		p.conn = nil
	}
}

// DeleteStaleFlows makes UDP clients follow what Sync has committed.
func (p *Proxy) DeleteStaleFlows() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.staleFlows {
		return nil
	}
	err := deleteStaleFlows(p.opts.Cluster, p.endpointsBehind)
	p.staleFlows = err != nil
	return err
}

// Balanced returns, in order, the UIDs of the Services of the built-in load balancer whose ports are all open.
// It returns nothing if they are the same as at the last call.
func (p *Proxy) Balanced() (services []string, changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.rebalanced {
		return nil, false
	}
	p.rebalanced = false
	return slices.Sorted(maps.Values(p.balanced)), true
}

// Invalidate makes the next Sync write the whole table.
func (p *Proxy) Invalidate() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.disconnect()
}

// Close frees the proxy's sockets and leaves its rules in place.
func (p *Proxy) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.disconnect()
	for f := range p.claims.held {
		p.claims.release(f)
	}
	for _, check := range p.health {
		check.stop()
	}
}
