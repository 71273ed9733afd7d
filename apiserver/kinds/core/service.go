package core

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

func serviceKind(a *allocator) registry.Kind[*corev1.Service] {
	return registry.Kind[*corev1.Service]{
		Resource:       "services",
		ShortNames:     []string{"svc"},
		Categories:     registry.InAll,
		Name:           apivalidation.NameIsDNSLabel,
		CreateOnUpdate: true,
		ReturnDeleted:  true,
		Default:        defaultService,
		Begin:          a.assign,
		Claims:         a.claims,
		Serve:          func(s *registry.Store[*corev1.Service]) rest.Storage { return retryingServices{s} },
		PrepareUpdate: func(service, _ *corev1.Service) {
			if !isLoadBalancer(service) {
				service.Status.LoadBalancer = corev1.LoadBalancerStatus{}
			}
		},
		Validate:       validateService,
		ValidateUpdate: validateServiceUpdate,
		ValidateStatus: validateServiceStatus,
		Fields: func(s *corev1.Service) fields.Set {
			return fields.Set{"spec.clusterIP": s.Spec.ClusterIP, "spec.type": string(s.Spec.Type)}
		},
		Row: serviceRow,
	}
}

func isLoadBalancer(s *corev1.Service) bool { return s.Spec.Type == corev1.ServiceTypeLoadBalancer }
func isAlias(s *corev1.Service) bool        { return s.Spec.Type == corev1.ServiceTypeExternalName }
func isHeadless(s *corev1.Service) bool     { return s.Spec.ClusterIP == corev1.ClusterIPNone }

func hasNodePorts(s *corev1.Service) bool {
	return s.Spec.Type == corev1.ServiceTypeNodePort || isLoadBalancer(s)
}

func isExternal(s *corev1.Service) bool {
	return hasNodePorts(s) || (s.Spec.Type == corev1.ServiceTypeClusterIP && len(s.Spec.ExternalIPs) > 0)
}

func needsHealthCheck(s *corev1.Service) bool {
	return isLoadBalancer(s) && s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
}

func defaultService(s *corev1.Service) {
	spec := &s.Spec
	registry.Default(&spec.Type, corev1.ServiceTypeClusterIP)
	registry.Default(&spec.SessionAffinity, corev1.ServiceAffinityNone)
	switch spec.SessionAffinity {
	case corev1.ServiceAffinityNone:
		spec.SessionAffinityConfig = nil
	case corev1.ServiceAffinityClientIP:
		registry.DefaultPtr(&spec.SessionAffinityConfig, corev1.SessionAffinityConfig{})
		registry.DefaultPtr(&spec.SessionAffinityConfig.ClientIP, corev1.ClientIPConfig{})
		registry.DefaultPtr(&spec.SessionAffinityConfig.ClientIP.TimeoutSeconds, corev1.DefaultClientIPServiceAffinitySeconds)
	}
	for i := range spec.Ports {
		port := &spec.Ports[i]
		registry.Default(&port.Protocol, corev1.ProtocolTCP)
		if port.TargetPort.IntVal == 0 && port.TargetPort.StrVal == "" {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
	}
	if isExternal(s) {
		registry.Default(&spec.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyCluster)
	}
	if isAlias(s) {
		spec.InternalTrafficPolicy = nil
	} else {
		registry.DefaultPtr(&spec.InternalTrafficPolicy, corev1.ServiceInternalTrafficPolicyCluster)
	}
	if isLoadBalancer(s) {
		registry.DefaultPtr(&spec.AllocateLoadBalancerNodePorts, true)
	}
	for i := range s.Status.LoadBalancer.Ingress {
		if ingress := &s.Status.LoadBalancer.Ingress[i]; ingress.IP != "" {
			registry.DefaultPtr(&ingress.IPMode, corev1.LoadBalancerIPModeVIP)
		}
	}
}

// carryOver reconciles an update with what the server once filled in. A manifest that leaves those
// values out keeps them, and a change of type sheds the ones that the client merely sent back.
func carryOver(s, old *corev1.Service) {
	spec, before := &s.Spec, &old.Spec
	switch {
	case !isAlias(s) && !isAlias(old):
		registry.Default(&spec.ClusterIP, before.ClusterIP)
		registry.Default(&spec.IPFamilyPolicy, before.IPFamilyPolicy)
		if len(spec.IPFamilies) == 0 {
			spec.IPFamilies = before.IPFamilies
		}
		if slices.Equal(spec.ClusterIPs, before.ClusterIPs) {
			spec.ClusterIPs = nil
		}
	case !isAlias(old) && (spec.ClusterIP == "" || spec.ClusterIP == before.ClusterIP):
		spec.ClusterIP, spec.ClusterIPs, spec.IPFamilies, spec.IPFamilyPolicy = "", nil, nil, nil
	}

	held, requested := nodePortsOf(old), nodePortsOf(s)
	for i := range spec.Ports {
		port := &spec.Ports[i]
		if !hasNodePorts(s) && held.Has(port.NodePort) {
			port.NodePort = 0
		}
		for _, previous := range before.Ports {
			if hasNodePorts(s) && previous.Name == port.Name && !requested.Has(previous.NodePort) && (wantsNodePorts(s) || !wantsNodePorts(old)) {
				registry.Default(&port.NodePort, previous.NodePort)
			}
		}
	}
	if needsHealthCheck(s) {
		registry.Default(&spec.HealthCheckNodePort, before.HealthCheckNodePort)
	} else if spec.HealthCheckNodePort == before.HealthCheckNodePort {
		spec.HealthCheckNodePort = 0
	}
	if !isExternal(s) && spec.ExternalTrafficPolicy == before.ExternalTrafficPolicy {
		spec.ExternalTrafficPolicy = ""
	}
	if !isLoadBalancer(s) {
		if ptr.Equal(spec.AllocateLoadBalancerNodePorts, before.AllocateLoadBalancerNodePorts) {
			spec.AllocateLoadBalancerNodePorts = nil
		}
		if ptr.Equal(spec.LoadBalancerClass, before.LoadBalancerClass) {
			spec.LoadBalancerClass = nil
		}
	}
}

func serviceRow(s *corev1.Service) table.Row {
	var external, ports []string
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		external = append(external, cmp.Or(ingress.IP, ingress.Hostname))
	}
	slices.Sort(external)
	outside := strings.Join(append(external, s.Spec.ExternalIPs...), ",")
	if isAlias(s) {
		outside = s.Spec.ExternalName
	} else if isLoadBalancer(s) {
		outside = cmp.Or(outside, "<pending>")
	}
	for _, port := range s.Spec.Ports {
		if port.NodePort != 0 {
			ports = append(ports, fmt.Sprintf("%d:%d/%s", port.Port, port.NodePort, port.Protocol))
		} else {
			ports = append(ports, fmt.Sprintf("%d/%s", port.Port, port.Protocol))
		}
	}
	return table.Row{
		table.Name(s), table.Text("Type", s.Spec.Type), table.OrNone("Cluster-IP", s.Spec.ClusterIP),
		table.OrNone("External-IP", outside), table.List("Port(s)", ports), table.Age(s),
		table.Text("Selector", labels.FormatLabels(s.Spec.Selector)).Wide(),
	}
}
