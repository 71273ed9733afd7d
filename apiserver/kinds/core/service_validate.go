package core

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
)

func validateService(f check.Field, s *corev1.Service) {
	f = f.At("spec")
	spec := &s.Spec
	f.At("type").RequiredEnum(spec.Type, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	f.At("selector").Labels(spec.Selector)
	validateServicePorts(f.At("ports"), s)
	if isAlias(s) {
		const detail = "may not be set for ExternalName services"
		f.At("externalName").Required(strings.TrimSuffix(spec.ExternalName, "."), check.Subdomain)
		f.At("clusterIPs").Forbid(len(spec.ClusterIPs) > 0, detail)
		f.At("ipFamilies").Forbid(len(spec.IPFamilies) > 0, detail)
		f.At("ipFamilyPolicy").Forbid(spec.IPFamilyPolicy != nil, detail)
	} else {
		validateClusterIPs(f, s)
	}
	f.At("externalIPs").Each(spec.ExternalIPs, func(f check.Field, ip *string) { f.RoutableIP(*ip) })

	f.At("sessionAffinity").RequiredEnum(spec.SessionAffinity, corev1.ServiceAffinityNone, corev1.ServiceAffinityClientIP)
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		f.At("sessionAffinityConfig", "clientIP", "timeoutSeconds").Between(spec.SessionAffinityConfig.ClientIP.TimeoutSeconds, 1, 86400)
	}
	if isExternal(s) {
		f.At("externalTrafficPolicy").Enum(spec.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyCluster, corev1.ServiceExternalTrafficPolicyLocal)
	} else {
		f.At("externalTrafficPolicy").Want(spec.ExternalTrafficPolicy == "", spec.ExternalTrafficPolicy, "may only be set for externally-accessible services")
	}
	f.At("internalTrafficPolicy").OptionalEnum(spec.InternalTrafficPolicy, corev1.ServiceInternalTrafficPolicyCluster, corev1.ServiceInternalTrafficPolicyLocal)
	f.At("trafficDistribution").OptionalEnum(spec.TrafficDistribution, "PreferClose", corev1.ServiceTrafficDistributionPreferSameZone, corev1.ServiceTrafficDistributionPreferSameNode)
	f.At("healthCheckNodePort").Want(spec.HealthCheckNodePort == 0 || needsHealthCheck(s), spec.HealthCheckNodePort,
		"may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'")
	for _, port := range spec.Ports {
		f.At("healthCheckNodePort").Want(port.NodePort == 0 || port.NodePort != spec.HealthCheckNodePort, spec.HealthCheckNodePort, "provided port is already allocated")
	}
	validateLoadBalancer(f, s)
}

func validateServicePorts(f check.Field, s *corev1.Service) {
	f.Require(len(s.Spec.Ports) > 0 || isHeadless(s) || isAlias(s))
	names, ports, nodePorts := sets.New[string](), sets.New[string](), sets.New[string]()
	f.Each(s.Spec.Ports, func(f check.Field, port *corev1.ServicePort) {
		if port.Name != "" || len(s.Spec.Ports) > 1 {
			f.At("name").Required(port.Name, check.DNSLabel)
		}
		if port.Name != "" {
			f.At("name").Unique(names, port.Name)
		}
		f.At("port").Port(port.Port)
		f.At("targetPort").PortOrName(port.TargetPort)
		podspec.ValidateProtocol(f.At("protocol"), port.Protocol)
		if port.AppProtocol != nil {
			f.At("appProtocol").Is(*port.AppProtocol, check.LabelKey)
		}
		f.Unique(ports, fmt.Sprintf("%d/%s", port.Port, port.Protocol))
		if port.NodePort != 0 {
			f.At("nodePort").Forbid(s.Spec.Type == corev1.ServiceTypeClusterIP, "may not be used when `type` is 'ClusterIP'")
			f.At("nodePort").Unique(nodePorts, fmt.Sprintf("%d/%s", port.NodePort, port.Protocol))
		}
	})
}

func validateClusterIPs(f check.Field, s *corev1.Service) {
	const ipv4Only = "IPv6 is not supported: this cluster has only IPv4"
	spec := &s.Spec
	ips := f.At("clusterIPs")
	ips.Want(len(spec.ClusterIPs) == 1 && spec.ClusterIPs[0] == spec.ClusterIP, spec.ClusterIPs, "must hold `clusterIP` and nothing else")
	if isHeadless(s) {
		ips.Index(0).Want(!hasNodePorts(s), spec.ClusterIP, fmt.Sprintf("may not be set to 'None' for %s services", spec.Type))
	} else {
		ips.Index(0).Want(!ips.Index(0).IP(spec.ClusterIP).Is6(), spec.ClusterIP, ipv4Only)
	}
	f.At("ipFamilyPolicy").OptionalEnum(spec.IPFamilyPolicy, corev1.IPFamilyPolicySingleStack, corev1.IPFamilyPolicyPreferDualStack, corev1.IPFamilyPolicyRequireDualStack)
	families := sets.New[corev1.IPFamily]()
	f.At("ipFamilies").Each(spec.IPFamilies, func(f check.Field, family *corev1.IPFamily) {
		f.Enum(*family, corev1.IPv4Protocol, corev1.IPv6Protocol)
		f.Unique(families, *family)
		f.Want(*family != corev1.IPv6Protocol || isManual(s), *family, ipv4Only)
	})
	f.At("ipFamilyPolicy").Want(*spec.IPFamilyPolicy != corev1.IPFamilyPolicyRequireDualStack || isManual(s), *spec.IPFamilyPolicy, ipv4Only)
}

// isManual reports whether a Service is only a DNS name for endpoints that its user writes, in any family.
func isManual(s *corev1.Service) bool { return isHeadless(s) && len(s.Spec.Selector) == 0 }

func validateLoadBalancer(f check.Field, s *corev1.Service) {
	spec := &s.Spec
	if !isLoadBalancer(s) {
		const detail = "may only be used when `type` is 'LoadBalancer'"
		f.At("loadBalancerSourceRanges").Forbid(len(spec.LoadBalancerSourceRanges) > 0, detail)
		f.At("allocateLoadBalancerNodePorts").Forbid(spec.AllocateLoadBalancerNodePorts != nil, detail)
		f.At("loadBalancerClass").Forbid(spec.LoadBalancerClass != nil, detail)
		return
	}
	f.At("loadBalancerSourceRanges").Each(spec.LoadBalancerSourceRanges, func(f check.Field, cidr *string) { f.CIDR(strings.TrimSpace(*cidr)) })
	if spec.LoadBalancerClass != nil {
		f.At("loadBalancerClass").Is(*spec.LoadBalancerClass, check.LabelKey)
	}
}

func validateServiceUpdate(f check.Field, s, old *corev1.Service) {
	f = f.At("spec")
	if !isAlias(s) && !isAlias(old) {
		f.At("clusterIPs").Index(0).Want(s.Spec.ClusterIP == old.Spec.ClusterIP, s.Spec.ClusterIPs, "may not change once set")
	}
	if isLoadBalancer(s) && isLoadBalancer(old) {
		f.At("loadBalancerClass").Immutable(s.Spec.LoadBalancerClass, old.Spec.LoadBalancerClass)
	}
	if needsHealthCheck(s) && needsHealthCheck(old) {
		f.At("healthCheckNodePort").Forbid(s.Spec.HealthCheckNodePort != old.Spec.HealthCheckNodePort, "field is immutable")
	}
}

func validateServiceStatus(f check.Field, s, _ *corev1.Service) {
	f = f.At("status", "loadBalancer", "ingress")
	f.Forbid(len(s.Status.LoadBalancer.Ingress) > 0 && !isLoadBalancer(s), "may only be used when `spec.type` is 'LoadBalancer'")
	f.Each(s.Status.LoadBalancer.Ingress, func(f check.Field, ingress *corev1.LoadBalancerIngress) {
		if ingress.IP != "" {
			f.At("ip").IP(ingress.IP)
		}
		f.At("hostname").Optional(ingress.Hostname, check.Subdomain)
		f.At("ipMode").OptionalEnum(ingress.IPMode, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
	})
}
