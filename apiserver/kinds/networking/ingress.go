package networking

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var ingressKind = registry.Kind[*networkingv1.Ingress]{
	Resource:   "ingresses",
	ShortNames: []string{"ing"},
	Generation: true,
	Validate:   validateIngress,
	Row: func(ingress *networkingv1.Ingress) table.Row {
		var hosts, addresses []string
		for _, rule := range ingress.Spec.Rules {
			if rule.Host != "" {
				hosts = append(hosts, rule.Host)
			}
		}
		for _, point := range ingress.Status.LoadBalancer.Ingress {
			addresses = append(addresses, cmp.Or(point.IP, point.Hostname))
		}
		ports := "80"
		if len(ingress.Spec.TLS) > 0 {
			ports = "80, 443"
		}
		return table.Row{
			table.Name(ingress), table.OrNone("Class", ptr.Deref(ingress.Spec.IngressClassName, "")), table.Text("Hosts", cmp.Or(table.Abridge(hosts), "*")),
			table.Text("Address", strings.Join(addresses, ",")), table.Text("Ports", ports), table.Age(ingress),
		}
	},
}

func hostName(host string) []string {
	if _, err := netip.ParseAddr(host); err == nil {
		return []string{"must be a DNS name, not an IP address"}
	}
	if strings.Contains(host, "*") {
		return validation.IsWildcardDNS1123Subdomain(host)
	}
	return check.Subdomain(host)
}

func validateIngress(f check.Field, ingress *networkingv1.Ingress) {
	f, spec := f.At("spec"), &ingress.Spec
	f.Want(len(spec.Rules) > 0 || spec.DefaultBackend != nil, spec.Rules, "either `defaultBackend` or `rules` must be specified")
	if spec.IngressClassName != nil {
		f.At("ingressClassName").Is(*spec.IngressClassName, check.Subdomain)
	}
	f.At("defaultBackend").IfSet(spec.DefaultBackend, validateBackend)
	f.At("tls").Each(spec.TLS, func(f check.Field, tls *networkingv1.IngressTLS) {
		f.At("hosts").All(tls.Hosts, hostName)
		f.At("secretName").Optional(tls.SecretName, check.Subdomain)
	})
	f.At("rules").Each(spec.Rules, func(f check.Field, rule *networkingv1.IngressRule) {
		f.At("host").Optional(rule.Host, hostName)
		if rule.HTTP != nil {
			f.At("http", "paths").Require(len(rule.HTTP.Paths) > 0)
			f.At("http", "paths").Each(rule.HTTP.Paths, validatePath)
		}
	})
}

func validatePath(f check.Field, p *networkingv1.HTTPIngressPath) {
	if !f.At("pathType").Require(p.PathType != nil) {
		return
	}
	f.At("pathType").Enum(*p.PathType, networkingv1.PathTypeExact, networkingv1.PathTypePrefix, networkingv1.PathTypeImplementationSpecific)
	free := *p.PathType == networkingv1.PathTypeImplementationSpecific
	f.At("path").Want(strings.HasPrefix(p.Path, "/") || (free && p.Path == ""), p.Path, "must be an absolute path")
	ambiguous := slices.ContainsFunc([]string{"//", "/./", "/../", "%2f"}, func(part string) bool {
		return strings.Contains(strings.ToLower(strings.TrimSuffix(p.Path, "/"))+"/", part)
	})
	f.At("path").Want(free || !ambiguous, p.Path, "must not contain empty, '.' or '..' segments, or an encoded slash")
	validateBackend(f.At("backend"), &p.Backend)
}

func validateBackend(f check.Field, backend *networkingv1.IngressBackend) {
	switch service := backend.Service; {
	case !f.Want(len(check.Members(backend)) == 1, "", "must have exactly one of service and resource"):
	case service == nil:
		f.At("resource", "apiGroup").Group(backend.Resource.APIGroup)
		f.At("resource", "kind").Required(backend.Resource.Kind, check.PathSegment)
		f.At("resource", "name").Required(backend.Resource.Name, check.PathSegment)
	default:
		f.At("service", "name").Required(service.Name, check.DNSLabel)
		f.Require(service.Port.Name != "" || service.Port.Number != 0)
		f.Want(service.Port.Name == "" || service.Port.Number == 0, "", "cannot set both port name & port number")
		f.At("service", "port", "name").Optional(service.Port.Name, validation.IsValidPortName)
		f.At("service", "port", "number").Between(&service.Port.Number, 0, 65535)
	}
}

var ingressClassKind = registry.Kind[*networkingv1.IngressClass]{
	Resource:      "ingressclasses",
	ClusterScoped: true,
	Generation:    true,
	Default: func(class *networkingv1.IngressClass) {
		if class.Spec.Parameters != nil {
			registry.DefaultPtr(&class.Spec.Parameters.Scope, networkingv1.IngressClassParametersReferenceScopeCluster)
		}
	},
	Validate: func(f check.Field, class *networkingv1.IngressClass) {
		f.Add(validation.IsDomainPrefixedPath(f.At("spec", "controller").Path(), class.Spec.Controller)...)
		f.At("spec", "parameters").IfSet(class.Spec.Parameters, func(f check.Field, ref *networkingv1.IngressClassParametersReference) {
			f.At("apiGroup").Group(ref.APIGroup)
			f.At("kind").Required(ref.Kind, check.PathSegment)
			f.At("name").Required(ref.Name, check.PathSegment)
			f.At("scope").Enum(*ref.Scope, networkingv1.IngressClassParametersReferenceScopeCluster, networkingv1.IngressClassParametersReferenceScopeNamespace)
			if *ref.Scope == networkingv1.IngressClassParametersReferenceScopeNamespace {
				f.At("namespace").Required(ptr.Deref(ref.Namespace, ""), check.DNSLabel)
			} else {
				f.At("namespace").Forbid(ref.Namespace != nil, "may only be set when the scope is 'Namespace'")
			}
		})
	},
	ValidateUpdate: func(f check.Field, class, old *networkingv1.IngressClass) {
		f.At("spec", "controller").Immutable(class.Spec.Controller, old.Spec.Controller)
	},
	Row: func(class *networkingv1.IngressClass) table.Row {
		var parameters string
		if ref := class.Spec.Parameters; ref != nil {
			parameters = strings.TrimSuffix(ref.Kind+"."+ptr.Deref(ref.APIGroup, ""), ".") + "/" + ref.Name
		}
		return table.Row{table.Name(class), table.Text("Controller", class.Spec.Controller), table.OrNone("Parameters", parameters), table.Age(class)}
	},
}
