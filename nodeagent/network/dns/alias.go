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
	parts := slices.Clone(labels[1:])
	slices.Reverse(parts)
	alias := types.NamespacedName{Namespace: labels[0], Name: strings.Join(parts, ".")}
	services := z.catalog.ServicesCalled(alias)
	if len(services) == 0 || !z.mayAnswer(alias) {
		return node{}
	}
	var hosts []host
	for _, service := range services {
		hosts = append(hosts, z.hosts(types.NamespacedName{Namespace: service.Namespace, Name: service.Name}, service)...)
	}
	return holding(addresses(name, hosts))
}

// mayAnswer keeps an alias with dots from capturing other names. Every pod tries a name under svc before it tries
// the name itself, so the namespaces "com" and "local" could otherwise answer all pods for most names.
func (z zone) mayAnswer(alias types.NamespacedName) bool {
	if !strings.Contains(alias.Name, ".") {
		return true
	}
	ofCluster := func(suffix string) bool { return strings.HasSuffix(alias.Name+".", "."+suffix) }
	return !ofCluster("svc.") && !ofCluster(z.origin) && z.namespaceAt(z.client) == alias.Namespace
}
