package network

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/netpolicy"
	"wherry.dev/wherry/internal/wake"
	"wherry.dev/wherry/nodeagent/network/nft"
	"wherry.dev/wherry/nodeagent/network/podlink"
	"wherry.dev/wherry/nodeagent/network/policy"
)

const byGroup = "policy-group"

// watchPolicies asks for a pass when anything changes that the rules of NetworkPolicies depend on.
func (n *Network) watchPolicies() error {
	always := wake.OnChange(n.policiesChanged)
	relabelled := always
	relabelled.UpdateFunc = func(before, after any) {
		if old, now := before.(*corev1.Pod), after.(*corev1.Pod); old.UID != now.UID || !maps.Equal(old.Labels, now.Labels) {
			n.policiesChanged()
		}
	}
	published := n.opts.EndpointSlices.Informer()
	_, policiesErr := n.opts.Policies.Informer().AddEventHandler(always)
	_, podsErr := n.opts.OwnPods.Informer().AddEventHandler(relabelled)
	_, groupsErr := published.AddEventHandler(cache.FilteringResourceEventHandler{Handler: always, FilterFunc: func(obj any) bool {
		slice, ok := obj.(*discoveryv1.EndpointSlice)
		return !ok || slices.ContainsFunc(netpolicy.ListedBy(slice), n.usesGroup)
	}})
	return errors.Join(policiesErr, podsErr, groupsErr, published.AddIndexers(cache.Indexers{
		byGroup: func(obj any) ([]string, error) { return netpolicy.ListedBy(obj.(*discoveryv1.EndpointSlice)), nil },
	}))
}

func (n *Network) usesGroup(group string) bool {
	_, used := n.usedGroups.Load(group)
	return used
}

func (n *Network) policiesChanged() {
	n.policiesStale.Store(true)
	n.wake.Raise()
}

func (n *Network) hasPolicies() bool {
	return len(n.opts.Policies.Informer().GetStore().ListKeys()) > 0
}

// stagePolicies gives the proxy's next pass the rules of NetworkPolicies, if they may have changed.
func (n *Network) stagePolicies() {
	if !n.policiesStale.Swap(false) {
		return
	}
	n.usedGroups.Clear()
	// A cache cannot fail to list.
	policies, _ := n.opts.Policies.Lister().List(labels.Everything())
	if len(policies) == 0 {
		// With no rules at all, packets pay nothing.
		n.proxy.SetPolicies(nft.Objects{})
		return
	}
	own, _ := n.opts.OwnPods.Lister().List(labels.Everything())
	byLink := map[string]*corev1.Pod{}
	for _, pod := range own {
		byLink[podlink.Name(pod.UID)] = pod
	}
	pods := map[netip.Addr]*corev1.Pod{}
	for link, addr := range n.links.Leases() {
		pods[addr] = byLink[link]
	}
	n.proxy.SetPolicies(policy.Render(policy.World{Policies: policies, Pods: pods, Members: n.members, DNS: n.opts.Cluster.DNSAddr(), PodCIDR: n.opts.Cluster.PodCIDR}))
}

func (n *Network) members(group string) map[uint16][]netip.Addr {
	n.usedGroups.Store(group, nil)
	members := map[uint16][]netip.Addr{}
	published, _ := n.opts.EndpointSlices.Informer().GetIndexer().ByIndex(byGroup, group) // The index exists.
	for _, obj := range published {
		slice, port := obj.(*discoveryv1.EndpointSlice), uint16(0)
		if len(slice.Ports) > 0 {
			port = uint16(ptr.Deref(slice.Ports[0].Port, 0))
		}
		for _, endpoint := range slice.Endpoints {
			if addr, _ := netip.ParseAddr(endpoint.Addresses[0]); addr.Is4() {
				members[port] = append(members[port], addr)
			}
		}
	}
	return members
}
