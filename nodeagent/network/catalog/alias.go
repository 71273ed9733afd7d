package catalog

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/internal/cluster"
)

func aliases(service *corev1.Service) []string {
	var keys []string
	list := strings.ToLower(service.Annotations[cluster.AliasesAnnotation])
	for name := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		keys = append(keys, types.NamespacedName{Namespace: service.Namespace, Name: name}.String())
	}
	return keys
}

// ServicesCalled returns the Services that have an alias.
func (c *Catalog) ServicesCalled(alias types.NamespacedName) []*corev1.Service {
	return lookup[*corev1.Service](c.services, byAlias, alias.String())
}
