package compose

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/internal/cluster"
)

var (
	inward  = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}
	outward = []networkingv1.PolicyType{networkingv1.PolicyTypeEgress}
)

// policy adds one of the service's own.
func (t *translation) policy(suffix string, spec networkingv1.NetworkPolicySpec) {
	spec.PodSelector.MatchLabels = t.selector()
	t.addSupport(&networkingv1.NetworkPolicy{ObjectMeta: t.ownMeta(t.Name + "-" + suffix), Spec: spec})
}

// networks lets the members of each network reach each other, and no other pod reach them.
func (t *translation) networks() {
	switch t.NetworkMode {
	case "":
	case "host":
		t.pin("network_mode")
		t.pod.HostNetwork, t.pod.DNSPolicy, t.exclusive = true, corev1.DNSClusterFirstWithHostNet, true
		return
	case "none":
		t.policy("isolated", networkingv1.NetworkPolicySpec{PolicyTypes: slices.Concat(inward, outward)})
		return
	default:
		t.refuse(t.path+".network_mode", "only host and none are translated, and not %s", t.NetworkMode)
	}
	var peers []networkingv1.NetworkPolicyPeer
	internal := len(t.Networks) > 0
	for _, name := range sortedKeys(t.Networks) {
		source, network := "networks."+name, t.project.Networks[name]
		t.screen(t.path+"."+source, t.Networks[name], "aliases")
		t.screen(source, network, "name driver internal external")
		if network.External {
			t.refuse(source+".external", "pods cannot join Docker's networks; reach other projects at SERVICE.NAMESPACE, with a NetworkPolicy that allows it")
		} else if !slices.Contains([]string{"", "bridge", "overlay"}, network.Driver) {
			t.refuse(source+".driver", "pods are only on the cluster's network, and not on %s", network.Driver)
		}
		internal = internal && network.Internal

		label := networkLabelPrefix + ObjectName(name)
		t.template.Labels[label] = "true"
		members := metav1.LabelSelector{MatchLabels: map[string]string{ProjectLabel: projectID(t.project.Name), label: "true"}}
		peers = append(peers, networkingv1.NetworkPolicyPeer{PodSelector: &members})
		t.addSupport(&networkingv1.NetworkPolicy{ObjectMeta: t.meta(source, t.project.Name+"-"+name), Spec: networkingv1.NetworkPolicySpec{
			PodSelector: members, PolicyTypes: inward, Ingress: []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: &members}}}},
		}})
	}
	if internal {
		dns := networkingv1.NetworkPolicyPeer{
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: metav1.NamespaceSystem}},
			PodSelector:       &metav1.LabelSelector{MatchLabels: map[string]string{"k8s-app": cluster.DNSService}},
		}
		t.policy("internal", networkingv1.NetworkPolicySpec{PolicyTypes: outward, Egress: []networkingv1.NetworkPolicyEgressRule{{To: append(peers, dns)}}})
	}
}

func (t *translation) ports() {
	key := t.path + ".ports"
	var public []networkingv1.NetworkPolicyPort
	var floating []corev1.ServicePort
	for _, p := range t.Ports {
		t.screen(key, p, "name mode host_ip target published protocol app_protocol")
		port := corev1.ContainerPort{ContainerPort: int32(p.Target), Protocol: corev1.Protocol(strings.ToUpper(cmp.Or(p.Protocol, "tcp")))}
		addr, _ := netip.ParseAddr(cmp.Or(p.HostIP, "0.0.0.0"))
		if !addr.IsUnspecified() {
			port.HostIP = p.HostIP
		}
		number, err := strconv.ParseUint(cmp.Or(p.Published, "0"), 10, 16)
		switch {
		case t.NetworkMode != "":
			t.note(key, "have no effect with network_mode %s", t.NetworkMode)
			continue
		case !addr.Is4():
			t.refuse(key, "%s is not an IPv4 address, and IPv6 is not supported", p.HostIP)
		case err != nil:
			t.refuse(key, "give port %d one port of the host, and not %s", p.Target, p.Published)
		case number == 0 && port.HostIP != "":
			t.refuse(key, "give port %d a port of the host, since a node port would be open on more than %s", p.Target, p.HostIP)
		case number == 0:
			name := strings.ToLower(fmt.Sprintf("%s-%d", port.Protocol, p.Target))
			floating = append(floating, corev1.ServicePort{Name: name, Port: port.ContainerPort, Protocol: port.Protocol})
		case t.GetScale() > 1:
			t.refuse(key, "%d replicas cannot share port %d of the host; leave the host's port out to get a node port", t.GetScale(), number)
		default:
			t.pin("ports")
			port.HostPort, t.exclusive = int32(number), true
		}
		t.container.Ports = append(t.container.Ports, port)
		// A pod can always be reached by its own host.
		if !addr.IsLoopback() {
			public = append(public, networkingv1.NetworkPolicyPort{Protocol: &port.Protocol, Port: new(intstr.FromInt32(port.ContainerPort))})
		}
	}
	if len(public) > 0 {
		t.policy("published", networkingv1.NetworkPolicySpec{PolicyTypes: inward, Ingress: []networkingv1.NetworkPolicyIngressRule{{Ports: public}}})
	}
	if len(floating) > 0 {
		t.addSupport(&corev1.Service{ObjectMeta: t.ownMeta(t.Name + "-published"), Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort, Selector: t.selector(), Ports: floating}})
	}
}

// names makes the service's names lead straight to its pods, on every port and healthy or not, as under Docker.
func (t *translation) names() {
	service := &corev1.Service{ObjectMeta: t.ownMeta(t.Name), Spec: corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone, Selector: t.selector(), PublishNotReadyAddresses: true}}
	aliases := []string{t.Name, t.ContainerName, t.Hostname}
	for _, network := range t.Networks {
		if network != nil {
			aliases = append(aliases, network.Aliases...)
		}
	}
	for _, other := range t.project.Services {
		for _, link := range other.Links {
			if name, alias, _ := strings.Cut(link, ":"); name == t.Name {
				aliases = append(aliases, alias)
			}
		}
	}
	for i := range aliases {
		aliases[i] = strings.ToLower(aliases[i])
	}
	slices.Sort(aliases)
	if aliases = slices.DeleteFunc(slices.Compact(aliases), func(a string) bool { return a == "" || a == service.Name }); len(aliases) > 0 {
		service.Annotations[cluster.AliasesAnnotation] = strings.Join(aliases, ",")
	}
	t.addSupport(service)

	if t.Hostname != "" && !t.pod.HostNetwork {
		if t.pod.Hostname = t.Hostname; len(validation.IsDNS1123Label(t.Hostname)) > 0 {
			t.pod.Hostname = ObjectName(t.Hostname)
			t.note(t.path+".hostname", "the container calls itself %s, and others reach it as %s too", t.pod.Hostname, t.Hostname)
		}
	}
	t.resolver()
}

func (t *translation) resolver() {
	for _, name := range sortedKeys(t.ExtraHosts) {
		for _, addr := range t.ExtraHosts[name] {
			if addr == "host-gateway" {
				if t.pin("extra_hosts"); t.host.Node != "" && !t.host.Addr.IsValid() {
					t.refuse(t.path+".extra_hosts", "this machine has no address for host-gateway")
				}
				addr = t.host.Addr.String()
			}
			t.pod.HostAliases = append(t.pod.HostAliases, corev1.HostAlias{IP: addr, Hostnames: []string{name}})
		}
	}
	if len(t.DNSSearch)+len(t.DNSOpts) > 0 {
		t.pod.DNSConfig = &corev1.PodDNSConfig{Searches: t.DNSSearch}
	}
	for _, text := range t.DNSOpts {
		option := corev1.PodDNSConfigOption{Name: text}
		if name, value, ok := strings.Cut(text, ":"); ok {
			option = corev1.PodDNSConfigOption{Name: name, Value: &value}
		}
		t.pod.DNSConfig.Options = append(t.pod.DNSConfig.Options, option)
	}
}
