package ingress

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// A backend is a port of a Service.
type backend struct {
	service types.NamespacedName
	port    networkingv1.ServiceBackendPort
}

type route struct {
	path  string
	exact bool
	backend
}

func (r route) matches(path string) bool {
	return path == r.path || !r.exact && strings.HasPrefix(path, r.path+"/")
}

// A site is what is served under one host name.
type site struct {
	// routes are in the order in which they are tried.
	routes   []route
	fallback *backend
}

// A secretRef is an Ingress's name for a certificate.
type secretRef struct {
	ingress *networkingv1.Ingress
	name    string
}

// byHost is keyed by host name, which may be a wildcard, or empty for all others.
type byHost[T comparable] map[string]T

// lookup returns what serves a host name, or the zero value.
func (m byHost[T]) lookup(host string) T {
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	return cmp.Or(m[host], m[wildcard(host)], m[""])
}

// A layout is all Ingresses taken together.
type layout struct {
	sites   byHost[*site]
	secrets byHost[secretRef]
	owners  map[string]string
}

// A complaint is why a part of an Ingress is not served.
type complaint struct {
	ingress *networkingv1.Ingress
	message string
}

// arrange turns Ingresses into a layout. Wherever two disagree, the older wins.
func arrange(ingresses []*networkingv1.Ingress) (all layout, complaints []complaint) {
	all = layout{byHost[*site]{}, byHost[secretRef]{}, map[string]string{}}
	for _, ingress := range slices.SortedFunc(slices.Values(ingresses), func(a, b *networkingv1.Ingress) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	}) {
		for _, message := range all.add(ingress) {
			complaints = append(complaints, complaint{ingress, message})
		}
	}
	for _, s := range all.sites {
		slices.SortStableFunc(s.routes, func(a, b route) int {
			rank := func(r route) int {
				if r.exact {
					return 2*len(r.path) + 1
				}
				return 2 * len(r.path)
			}
			return rank(b) - rank(a)
		})
	}
	return all, complaints
}

func (all layout) add(ingress *networkingv1.Ingress) (complaints []string) {
	backendOf := func(b *networkingv1.IngressBackend) *backend {
		if b == nil {
			return nil
		}
		if b.Service == nil {
			complaints = append(complaints, "A backend's resource is not supported: name a Service")
			return nil
		}
		return &backend{types.NamespacedName{Namespace: ingress.Namespace, Name: b.Service.Name}, b.Service.Port}
	}
	// What has no host name is open to all namespaces.
	claim := func(host string) bool {
		if owner := cmp.Or(all.owners[host], all.owners[wildcard(host)], ingress.Namespace); host != "" && owner != ingress.Namespace {
			complaints = append(complaints, fmt.Sprintf("The host %s belongs to an older Ingress in another namespace", host))
			return false
		}
		all.owners[host] = ingress.Namespace
		return true
	}
	var hosts []string
	rules, fallback := ingress.Spec.Rules, backendOf(ingress.Spec.DefaultBackend)
	if len(rules) == 0 {
		rules = []networkingv1.IngressRule{{}}
	}
	for _, rule := range rules {
		if !claim(rule.Host) {
			continue
		}
		s := cmp.Or(all.sites[rule.Host], &site{})
		all.sites[rule.Host], s.fallback, hosts = s, cmp.Or(s.fallback, fallback), append(hosts, rule.Host)
		for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			r := route{path: path.Path, exact: ptr.Deref(path.PathType, "") == networkingv1.PathTypeExact}
			if !r.exact {
				r.path = strings.TrimRight(r.path, "/")
			}
			if b := backendOf(&path.Backend); b != nil {
				r.backend = *b
				s.routes = append(s.routes, r)
			}
		}
	}
	for _, tls := range ingress.Spec.TLS {
		covered := tls.Hosts
		if len(covered) == 0 {
			covered = hosts
		}
		for _, host := range covered {
			if tls.SecretName != "" && claim(host) {
				all.secrets[host] = cmp.Or(all.secrets[host], secretRef{ingress, tls.SecretName})
			}
		}
	}
	return complaints
}

// wildcard returns the pattern that covers a host name, which stands for one label.
func wildcard(host string) string {
	_, parent, _ := strings.Cut(host, ".")
	return "*." + parent
}

// find returns the backend for a request, or nil.
func (all layout) find(host, path string) *backend {
	s := all.sites.lookup(host)
	if s == nil {
		return nil
	}
	if i := slices.IndexFunc(s.routes, func(r route) bool { return r.matches(path) }); i >= 0 {
		return &s.routes[i].backend
	}
	return s.fallback
}
