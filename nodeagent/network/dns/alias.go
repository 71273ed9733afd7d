package dns

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// findAlias answers NAMESPACE and then the labels of an alias, last first.
func (z zone) findAlias(name string, labels []string) node {
	if len(labels) < 2 {
		return node{}
	}
	alias := slices.Clone(labels[1:])
	slices.Reverse(alias)
	var hosts []host
	for _, service := range z.catalog.ServicesCalled(types.NamespacedName{Namespace: labels[0], Name: strings.Join(alias, ".")}) {
		hosts = append(hosts, z.hosts(types.NamespacedName{Namespace: service.Namespace, Name: service.Name}, service)...)
	}
	return holding(addresses(name, hosts))
}
