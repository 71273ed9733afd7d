package gce

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"reflect"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A balancer is a forwarding rule to a target pool, and a firewall rule that lets its traffic in. All three have
// its name, as has the reservation that holds its address while the forwarding rule is replaced.
type balancer struct {
	name, description string
	// address is one that the user has reserved, if any.
	address string
	// published is the one that the Service shows, if any.
	published string
	protocol  string
	// ports are in order.
	ports     []int32
	affinity  string
	sources   []string
	instances sets.Set[string]
}

func (b balancer) portRange() string {
	return fmt.Sprintf("%d-%d", b.ports[0], b.ports[len(b.ports)-1])
}

type forwardingRule struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	IPAddress   string `json:"IPAddress,omitempty"`
	IPProtocol  string `json:"IPProtocol"`
	PortRange   string `json:"portRange"`
	Target      string `json:"target"`
}

type targetPool struct {
	Name            string   `json:"name"`
	Description     string   `json:"description"`
	SessionAffinity string   `json:"sessionAffinity"`
	Instances       []string `json:"instances,omitempty"`
}

type reservation struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	Address     string `json:"address"`
}

// ensureBalancer returns the balancer's address, which stays the same whatever step fails.
func (p *Provider) ensureBalancer(ctx context.Context, b balancer) (string, error) {
	ruleLink, ownLink := p.regional("forwardingRules", b.name), p.regional("addresses", b.name)
	rule, err := get[forwardingRule](ctx, p, ruleLink)
	if err != nil {
		return "", err
	}
	pool, err := get[targetPool](ctx, p, p.regional("targetPools", b.name))
	if err != nil {
		return "", err
	}
	own, err := get[reservation](ctx, p, ownLink)
	if err != nil {
		return "", err
	}
	address, err := p.addressFor(ctx, b, rule, own)
	if err != nil {
		return "", err
	}
	stalePool := pool != nil && cmp.Or(pool.SessionAffinity, "NONE") != b.affinity
	if rule != nil && (stalePool || rule.IPAddress != address || rule.IPProtocol != b.protocol || rule.PortRange != b.portRange()) {
		if err := p.holdAddress(ctx, b, address, rule.IPAddress, own); err != nil {
			return "", err
		}
		if err := p.remove(ctx, ruleLink); err != nil {
			return "", err
		}
		rule = nil
	}
	if err := p.ensurePool(ctx, b, pool, stalePool); err != nil {
		return "", err
	}
	if rule == nil {
		if rule, err = p.insertRule(ctx, b, address); err != nil {
			return "", err
		}
	}
	if err := p.ensureFirewall(ctx, b, rule.IPAddress); err != nil {
		return "", err
	}
	// The rule holds the address now, so this only makes it ephemeral again, or lets go of the one before.
	return rule.IPAddress, p.remove(ctx, ownLink)
}

// addressFor returns the address that a balancer is to have, or nothing for a new one.
func (p *Provider) addressFor(ctx context.Context, b balancer, rule *forwardingRule, own *reservation) (string, error) {
	switch {
	case b.address != "":
		return b.address, nil
	case rule != nil:
		return rule.IPAddress, nil
	}
	// An earlier try may have deleted the rule, and left the address in the user's reservation or in ours.
	switch reserved, err := p.reserved(ctx); {
	case err != nil:
		return "", err
	case reserved.Has(b.published):
		return b.published, nil
	case own != nil:
		return own.Address, nil
	}
	return "", nil
}

func (p *Provider) reserved(ctx context.Context) (sets.Set[string], error) {
	addresses := sets.New[string]()
	return addresses, pages(ctx, p, p.regional("addresses"), func(all []reservation) {
		for _, r := range all {
			addresses.Insert(r.Address)
		}
	})
}

// holdAddress makes sure that a rule's present address is reserved before the rule is deleted, also if another is
// wanted: that one may turn out to be in use.
func (p *Provider) holdAddress(ctx context.Context, b balancer, wanted, present string, own *reservation) error {
	switch reserved, err := p.reserved(ctx); {
	case err != nil:
		return err
	case wanted != present && !reserved.Has(wanted):
		return fmt.Errorf("spec.loadBalancerIP %s is not reserved in %s", wanted, p.config.Region)
	case reserved.Has(present):
		return nil
	case own != nil:
		// It is left from a move to another address.
		if err := p.remove(ctx, p.regional("addresses", b.name)); err != nil {
			return err
		}
	}
	return p.change(ctx, http.MethodPost, p.regional("addresses"), reservation{Name: b.name, Description: b.description, Address: present})
}

func (p *Provider) insertRule(ctx context.Context, b balancer, address string) (*forwardingRule, error) {
	if err := p.change(ctx, http.MethodPost, p.regional("forwardingRules"), forwardingRule{
		Name: b.name, Description: b.description, IPAddress: address, IPProtocol: b.protocol, PortRange: b.portRange(), Target: p.regional("targetPools", b.name),
	}); err != nil {
		return nil, err
	}
	rule := &forwardingRule{}
	return rule, p.call(ctx, http.MethodGet, p.regional("forwardingRules", b.name), nil, rule)
}

func (p *Provider) ensurePool(ctx context.Context, b balancer, pool *targetPool, stale bool) error {
	link := p.regional("targetPools", b.name)
	if stale {
		if err := p.remove(ctx, link); err != nil {
			return err
		}
	}
	if stale || pool == nil {
		return p.change(ctx, http.MethodPost, path.Dir(link), targetPool{Name: b.name, Description: b.description, SessionAffinity: b.affinity, Instances: sets.List(b.instances)})
	}
	present := sets.New[string]()
	for _, whole := range pool.Instances {
		present.Insert(partial(whole))
	}
	if err := p.changeMembers(ctx, link+"/addInstance", b.instances.Difference(present)); err != nil {
		return err
	}
	return p.changeMembers(ctx, link+"/removeInstance", present.Difference(b.instances))
}

func (p *Provider) changeMembers(ctx context.Context, link string, instances sets.Set[string]) error {
	if len(instances) == 0 {
		return nil
	}
	var request struct {
		Instances []map[string]string `json:"instances"`
	}
	for _, instance := range sets.List(instances) {
		request.Instances = append(request.Instances, map[string]string{"instance": instance})
	}
	return p.change(ctx, http.MethodPost, link, request)
}

type firewall struct {
	Name              string    `json:"name"`
	Description       string    `json:"description"`
	Network           string    `json:"network"`
	SourceRanges      []string  `json:"sourceRanges"`
	DestinationRanges []string  `json:"destinationRanges"`
	Allowed           []allowed `json:"allowed"`
}

type allowed struct {
	IPProtocol string   `json:"IPProtocol"`
	Ports      []string `json:"ports"`
}

// ensureFirewall opens the ports only for the balancer's address, and so not on the nodes' own.
func (p *Provider) ensureFirewall(ctx context.Context, b balancer, address string) error {
	link, ports := p.link("global", "firewalls", b.name), allowed{IPProtocol: strings.ToLower(b.protocol)}
	for _, port := range b.ports {
		ports.Ports = append(ports.Ports, strconv.Itoa(int(port)))
	}
	want := firewall{b.name, b.description, p.network(), b.sources, []string{address + "/32"}, []allowed{ports}}
	switch found, err := get[firewall](ctx, p, link); {
	case err != nil:
		return err
	case found == nil:
		return p.change(ctx, http.MethodPost, path.Dir(link), want)
	default:
		if found.Network = partial(found.Network); reflect.DeepEqual(*found, want) {
			return nil
		}
		return p.change(ctx, http.MethodPut, link, want)
	}
}

func (p *Provider) deleteBalancer(ctx context.Context, name string) error {
	for _, link := range []string{
		p.link("global", "firewalls", name), p.regional("forwardingRules", name), p.regional("targetPools", name), p.regional("addresses", name),
	} {
		if err := p.remove(ctx, link); err != nil {
			return err
		}
	}
	return nil
}
