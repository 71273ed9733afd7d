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

// A site is what is served under one host name, which may be a wildcard, or empty for all others.
type site struct {
	namespace string
	// routes are in the order in which they are tried.
	routes   []route
	fallback *backend
	// secret is the Ingress's name for the site's certificate, and declared is that Ingress.
	secret   string
	declared *networkingv1.Ingress
}

type sites map[string]*site

// A complaint is why a part of an Ingress is not served.
type complaint struct {
	ingress *networkingv1.Ingress
	message string
}

// arrange turns Ingresses into sites. Wherever two disagree, the older wins.
func arrange(ingresses []*networkingv1.Ingress) (all sites, complaints []complaint) {
	all = sites{}
	for _, ingress := range slices.SortedFunc(slices.Values(ingresses), func(a, b *networkingv1.Ingress) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	}) {
		for _, message := range all.add(ingress) {
			complaints = append(complaints, complaint{ingress, message})
		}
	}
	for _, s := range all {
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

func (all sites) add(ingress *networkingv1.Ingress) (complaints []string) {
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
	rules, fallback := ingress.Spec.Rules, backendOf(ingress.Spec.DefaultBackend)
	if len(rules) == 0 {
		rules = []networkingv1.IngressRule{{}}
	}
	for _, rule := range rules {
		// Paths without a host name are open to all namespaces.
		if owner := cmp.Or(all[rule.Host], all[wildcard(rule.Host)]); rule.Host != "" && owner != nil && owner.namespace != ingress.Namespace {
			complaints = append(complaints, fmt.Sprintf("The host %s belongs to an older Ingress in another namespace", rule.Host))
			continue
		}
		s := cmp.Or(all[rule.Host], &site{namespace: ingress.Namespace})
		all[rule.Host], s.fallback = s, cmp.Or(s.fallback, fallback)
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
		for _, tls := range ingress.Spec.TLS {
			covers := len(tls.Hosts) == 0 || slices.Contains(tls.Hosts, rule.Host) || slices.Contains(tls.Hosts, wildcard(rule.Host))
			if covers && s.secret == "" && s.namespace == ingress.Namespace {
				s.secret, s.declared = tls.SecretName, ingress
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

// site returns what serves a host name, or nil.
func (all sites) site(host string) *site {
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	return cmp.Or(all[host], all[wildcard(host)], all[""])
}

// find returns the backend for a request, or nil.
func (all sites) find(host, path string) *backend {
	s := all.site(host)
	if s == nil {
		return nil
	}
	if i := slices.IndexFunc(s.routes, func(r route) bool { return r.matches(path) }); i >= 0 {
		return &s.routes[i].backend
	}
	return s.fallback
}
