package nodeagent

import (
	"cmp"
	"strings"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/ingress"
	"wherry.dev/wherry/nodeagent/refs"
)

// entrance is the address at which clients outside reach the node's load balancers and ingress.
func (a *agent) entrance() string { return cmp.Or(a.ProxyAddress, a.NodeIP).String() }

func (a *agent) reportBalanced(services []string) {
	if len(services) > 0 {
		services = append([]string{a.entrance()}, services...)
	}
	a.node.Annotate(cluster.BalancedAnnotation, strings.Join(services, ","))
}

func (a *agent) newIngress(objects *refs.Cache) (*ingress.Server, error) {
	networking := a.api.all.Networking().V1()
	return ingress.New(ingress.Config{
		NodeName: a.NodeName, PodCIDR: a.Network.PodCIDR, Address: a.ProxyAddress, Events: a.events,
		Nodes: a.api.all.Core().V1().Nodes(), Ingresses: networking.Ingresses(), Classes: networking.IngressClasses(),
		Catalog: a.network.Catalog(), Secrets: objects, AwaitProxy: a.network.Release,
		Listening: func(listening bool) {
			var address string
			if listening {
				address = a.entrance()
			}
			a.node.Annotate(cluster.IngressAnnotation, address)
		},
	})
}
