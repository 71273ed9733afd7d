package podspec

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
)

const (
	longestLabel    = 63
	longestHostname = 64 // the kernel's limit
	mostNameservers = 3  // resolvers read no more
)

// hostnames returns the pod's own label, and its full name if it has a subdomain.
func hostnames(pod *corev1.Pod, domain string) (short, full string) {
	if pod.Spec.HostnameOverride != nil {
		return *pod.Spec.HostnameOverride, ""
	}
	short = cmp.Or(pod.Spec.Hostname, pod.Name)
	if len(short) > longestLabel {
		short = strings.TrimRight(short[:longestLabel], "-.")
	}
	if pod.Spec.Subdomain != "" {
		full = strings.Join([]string{short, pod.Spec.Subdomain, pod.Namespace, "svc", domain}, ".")
	}
	return short, full
}

// Hostname is what `hostname` prints in a pod with a network of its own.
func Hostname(pod *corev1.Pod, domain string) (string, error) {
	short, full := hostnames(pod, domain)
	switch {
	case full == "" || !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false):
		return short, nil
	case len(full) > longestHostname:
		return "", fmt.Errorf("setHostnameAsFQDN: %s has %d characters, and a host name may have %d", full, len(full), longestHostname)
	}
	return full, nil
}

const loopbackHosts = `# Kubernetes-managed hosts file.
127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::0	ip6-localnet
fe00::0	ip6-mcastprefix
fe00::1	ip6-allnodes
fe00::2	ip6-allrouters
`

// Hosts returns the pod's /etc/hosts. A pod on the host's network starts from the host's file.
func Hosts(pod *corev1.Pod, domain string, addr netip.Addr, hostFile string) string {
	var text string
	if pod.Spec.HostNetwork {
		text = "# Kubernetes-managed hosts file (host network).\n" + hostFile
	} else {
		short, full := hostnames(pod, domain)
		text = loopbackHosts + line("\t", addr.String(), full, short)
	}
	if len(pod.Spec.HostAliases) > 0 {
		text += "\n# Entries added by HostAliases.\n"
	}
	for _, alias := range pod.Spec.HostAliases {
		text += line("\t", alias.IP, alias.Hostnames...)
	}
	return text
}

// line joins words. White space within one is dropped, so that it cannot start a line of its own.
func line(separator, first string, rest ...string) string {
	var words []string
	for _, word := range append([]string{first}, rest...) {
		if word = strings.Join(strings.Fields(word), ""); word != "" {
			words = append(words, word)
		}
	}
	return strings.Join(words, separator) + "\n"
}

// Resolver is the content of a resolv.conf.
type Resolver struct {
	Nameservers, Searches, Options []string
}

// DNS applies the pod's DNS policy and configuration to the host's resolver.
func DNS(pod *corev1.Pod, network cluster.Network, host Resolver) Resolver {
	var r Resolver
	switch policy := pod.Spec.DNSPolicy; {
	case policy == corev1.DNSNone:
	case policy == corev1.DNSDefault, pod.Spec.HostNetwork && policy != corev1.DNSClusterFirstWithHostNet:
		r = host
	default:
		r = Resolver{
			Nameservers: []string{network.DNSAddr().String()},
			Searches:    append([]string{pod.Namespace + ".svc." + network.Domain, "svc." + network.Domain, network.Domain}, host.Searches...),
			Options:     []string{"ndots:5"},
		}
	}
	config := ptr.Deref(pod.Spec.DNSConfig, corev1.PodDNSConfig{})
	r.Nameservers = distinct(r.Nameservers, config.Nameservers)
	r.Nameservers = r.Nameservers[:min(len(r.Nameservers), mostNameservers)]
	r.Searches = distinct(r.Searches, config.Searches)
	r.Options = slices.Clone(r.Options)
	for _, o := range config.Options {
		r.Options = slices.DeleteFunc(r.Options, func(old string) bool { return old == o.Name || strings.HasPrefix(old, o.Name+":") })
		option := o.Name
		if value := ptr.Deref(o.Value, ""); value != "" {
			option += ":" + value
		}
		r.Options = append(r.Options, option)
	}
	return r
}

func distinct(lists ...[]string) []string {
	var out []string
	for _, s := range slices.Concat(lists...) {
		if !slices.Contains(out, s) {
			out = append(out, s)
		}
	}
	return out
}

func (r Resolver) String() string {
	var text string
	if len(r.Searches) > 0 {
		text += line(" ", "search", r.Searches...)
	}
	for _, server := range r.Nameservers {
		text += line(" ", "nameserver", server)
	}
	if len(r.Options) > 0 {
		text += line(" ", "options", r.Options...)
	}
	return text
}
