package proxy

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// RetryPorts makes the next Sync ask again for the ports that were in use. The kernel does not announce that a
// program on the host has given one up.
func (p *Proxy) RetryPorts() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.claims.freed = true
}

// stageServices looks at the Services that have changed, and at others only if a port that they wait for may be free.
func (p *Proxy) stageServices(ctx context.Context, changed []types.NamespacedName) {
	for p.stageByAge(ctx, changed); p.claims.freed; {
		p.claims.freed = false
		p.stageByAge(ctx, slices.Collect(maps.Keys(p.waiting)))
	}
}

func (p *Proxy) stageByAge(ctx context.Context, names []types.NamespacedName) {
	type change struct {
		name    types.NamespacedName
		service *corev1.Service
		created int64
	}
	var changes []change
	for _, name := range names {
		c := change{name: name, service: p.opts.Catalog.Service(name)}
		if c.service != nil {
			c.created = c.service.CreationTimestamp.Unix()
		}
		changes = append(changes, c)
	}
	// The deleted make room first. Then the oldest Service wins an address, on every node and after a restart.
	slices.SortFunc(changes, func(a, b change) int {
		return cmp.Or(cmp.Compare(a.created, b.created), cmp.Compare(a.name.String(), b.name.String()))
	})
	for _, c := range changes {
		p.stageService(ctx, c.name, c.service)
	}
}

func (p *Proxy) stageService(ctx context.Context, name types.NamespacedName, service *corev1.Service) {
	var ports []port
	var healthPort int32
	if service != nil {
		ports, healthPort = servicePorts(service, p.opts.Catalog.Slices(name), place{p.opts.NodeName, p.zone}, p.opts.Address), service.Spec.HealthCheckNodePort
	}
	for _, wanted := range ports {
		// The agent answers these itself.
		delete(wanted.Frontends, frontend{wanted.Protocol, netip.AddrPortFrom(p.opts.Cluster.DNSAddr(), 53)})
	}
	var reasons []string
	for _, err := range append(p.stage(owner{service: name}, ports), p.setHealthCheck(name, healthPort, ports)) {
		if err != nil {
			reasons = append(reasons, err.Error())
		}
	}
	was := p.balanced[name]
	drops := slices.ContainsFunc(ports, func(p port) bool { return p.ExternalLocal && len(p.usable(true)) == 0 })
	if delete(p.balanced, name); len(reasons) == 0 && len(ports) > 0 && isBalancedByNodes(service) && !drops {
		p.balanced[name] = string(service.UID)
	}
	p.rebalanced = p.rebalanced || p.balanced[name] != was
	if len(reasons) == 0 {
		delete(p.waiting, name)
		return
	}
	slices.Sort(reasons)
	if why := strings.Join(reasons, "; "); why != p.waiting[name] {
		p.waiting[name] = why
		logr.FromContextOrDiscard(ctx).Info("A port of a Service is not served on this node", "service", name, "reason", why)
		if p.opts.Events != nil {
			p.opts.Events.Eventf(service, corev1.EventTypeWarning, "PortUnavailable", "Not served on node %s: %s", p.opts.NodeName, why)
		}
	}
}

func (p *Proxy) setHealthCheck(name types.NamespacedName, number int32, ports []port) error {
	check := p.health[name]
	if check != nil && check.number != number {
		check.stop()
		delete(p.health, name)
		check, p.claims.freed = nil, true
	}
	if number == 0 {
		return nil
	}
	if check == nil {
		var err error
		if check, err = startHealthCheck(name, number); err != nil {
			return err
		}
		p.health[name] = check
	}
	check.count(ports)
	return nil
}
