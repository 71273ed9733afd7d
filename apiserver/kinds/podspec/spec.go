package podspec

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"wherry.dev/wherry/apiserver/check"
)

// ValidateTemplate checks the template of a workload.
func ValidateTemplate(f check.Field, template *corev1.PodTemplateSpec) {
	f.At("labels").Labels(template.Labels)
	f.At("annotations").Annotations(template.Annotations)
	Validate(f.At("spec"), &template.Spec)
	f.At("spec", "ephemeralContainers").Forbid(len(template.Spec.EphemeralContainers) > 0, "ephemeral containers not allowed in pod template")
}

// Validate checks the spec of a pod or a template.
func Validate(f check.Field, spec *corev1.PodSpec) {
	validateVolumes(f.At("volumes"), spec.Volumes)
	validateContainers(f, spec)
	validateScheduling(f, spec)
	validateDNS(f, spec)
	f.At("securityContext").IfSet(spec.SecurityContext, validatePodSecurity)
	f.At("resources").IfSet(spec.Resources, func(f check.Field, _ *corev1.ResourceRequirements) { validatePodResources(f, spec) })
	ValidateResourceList(f.At("overhead"), spec.Overhead, ContainerResourceName)

	f.At("restartPolicy").RequiredEnum(spec.RestartPolicy, corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever)
	f.At("activeDeadlineSeconds").Between(spec.ActiveDeadlineSeconds, 1, 1<<31-1)
	f.At("serviceAccountName").Optional(spec.ServiceAccountName, check.Subdomain)
	if spec.RuntimeClassName != nil {
		f.At("runtimeClassName").Is(*spec.RuntimeClassName, check.Subdomain)
	}
	if spec.OS != nil {
		f.At("os", "name").Require(spec.OS.Name != "")
		f.At("os").Enum(spec.OS.Name, corev1.Linux, corev1.Windows)
	}
	f.At("readinessGates").Each(spec.ReadinessGates, func(f check.Field, gate *corev1.PodReadinessGate) {
		f.At("conditionType").Is(string(gate.ConditionType), check.LabelKey)
	})
	claims := sets.New[string]()
	f.At("resourceClaims").Each(spec.ResourceClaims, func(f check.Field, claim *corev1.PodResourceClaim) {
		f.At("name").Required(claim.Name, check.DNSLabel)
		f.At("name").Unique(claims, claim.Name)
		f.Want(len(check.Members(claim)) == 1, claim, "must specify exactly one of `resourceClaimName` and `resourceClaimTemplateName`")
	})

	if network := spec.PodNetwork; network != nil {
		f.At("podNetwork").RequiredEnum(*network, corev1.PodNetworkDefault, corev1.PodNetworkIsolated)
		f.At("podNetwork").Forbid(*network == corev1.PodNetworkIsolated, "isolated pods are not supported: use a NetworkPolicy")
		f.At("podNetwork").Forbid(spec.HostNetwork, "when `hostNetwork` is true")
	}
	if spec.HostPID && spec.ShareProcessNamespace != nil && *spec.ShareProcessNamespace {
		f.At("shareProcessNamespace").Invalid(true, "ShareProcessNamespace and HostPID cannot both be enabled")
	}
	if spec.HostUsers != nil && !*spec.HostUsers {
		const detail = "when `hostUsers` is false"
		f.At("hostNetwork").Forbid(spec.HostNetwork, detail)
		f.At("hostPID").Forbid(spec.HostPID, detail)
		f.At("hostIPC").Forbid(spec.HostIPC, detail)
	}
}

func validateDNS(f check.Field, spec *corev1.PodSpec) {
	const maxNameservers, maxSearches, maxSearchBytes = 3, 32, 2048

	f.At("hostname").Optional(spec.Hostname, check.DNSLabel)
	f.At("subdomain").Optional(spec.Subdomain, check.DNSLabel)
	if name := spec.HostnameOverride; name != nil {
		f.At("hostnameOverride").Is(*name, check.Subdomain)
		f.At("hostnameOverride").MaxBytes(len(*name), 64)
	}
	f.At("hostAliases").Each(spec.HostAliases, func(f check.Field, alias *corev1.HostAlias) {
		f.At("ip").IP(alias.IP)
		f.At("hostnames").All(alias.Hostnames, check.Subdomain)
	})
	f.At("dnsPolicy").RequiredEnum(spec.DNSPolicy, corev1.DNSClusterFirst, corev1.DNSClusterFirstWithHostNet, corev1.DNSDefault, corev1.DNSNone)

	f = f.At("dnsConfig")
	config := spec.DNSConfig
	if config == nil {
		if spec.DNSPolicy == corev1.DNSNone {
			f.Missing("must provide `dnsConfig` when `dnsPolicy` is None")
		}
		return
	}
	if spec.DNSPolicy == corev1.DNSNone && len(config.Nameservers) == 0 {
		f.At("nameservers").Missing("must provide at least one DNS nameserver when `dnsPolicy` is None")
	}
	f.At("nameservers").Want(len(config.Nameservers) <= maxNameservers, config.Nameservers, "must not have more than 3 nameservers")
	f.At("nameservers").Each(config.Nameservers, func(f check.Field, server *string) { f.IP(*server) })
	f.At("searches").Want(len(config.Searches) <= maxSearches && len(strings.Join(config.Searches, " ")) <= maxSearchBytes,
		config.Searches, "must not have more than 32 search paths or 2048 characters")
	f.At("searches").Each(config.Searches, func(f check.Field, search *string) {
		if *search != "." {
			f.Is(strings.TrimSuffix(*search, "."), validation.IsDNS1123SubdomainWithUnderscore)
		}
	})
	f.At("options").Each(config.Options, func(f check.Field, option *corev1.PodDNSConfigOption) { f.Require(option.Name != "") })
}

var sysctlName = regexp.MustCompile(`^([a-z0-9]([-_a-z0-9]*[a-z0-9])?[./])*[a-z0-9]([-_a-z0-9]*[a-z0-9])?$`)

func validatePodSecurity(f check.Field, security *corev1.PodSecurityContext) {
	validateID(f.At("runAsUser"), security.RunAsUser)
	validateID(f.At("runAsGroup"), security.RunAsGroup)
	validateID(f.At("fsGroup"), security.FSGroup)
	f.At("supplementalGroups").Each(security.SupplementalGroups, validateID)
	f.At("fsGroupChangePolicy").OptionalEnum(security.FSGroupChangePolicy, corev1.FSGroupChangeAlways, corev1.FSGroupChangeOnRootMismatch)
	f.At("supplementalGroupsPolicy").OptionalEnum(security.SupplementalGroupsPolicy, corev1.SupplementalGroupsPolicyMerge, corev1.SupplementalGroupsPolicyStrict)
	f.At("seLinuxChangePolicy").OptionalEnum(security.SELinuxChangePolicy, corev1.SELinuxChangePolicyRecursive, corev1.SELinuxChangePolicyMountOption)
	validateProfiles(f, security.SeccompProfile, security.AppArmorProfile)
	names := sets.New[string]()
	f.At("sysctls").Each(security.Sysctls, func(f check.Field, sysctl *corev1.Sysctl) {
		if f = f.At("name"); f.Require(sysctl.Name != "") {
			f.Want(len(sysctl.Name) <= 253 && sysctlName.MatchString(sysctl.Name), sysctl.Name, "must be the name of a kernel parameter, of at most 253 characters")
			f.Unique(names, sysctl.Name)
		}
	})
}

func validateContainerSecurity(f check.Field, security *corev1.SecurityContext) {
	validateID(f.At("runAsUser"), security.RunAsUser)
	validateID(f.At("runAsGroup"), security.RunAsGroup)
	f.At("procMount").OptionalEnum(security.ProcMount, corev1.DefaultProcMount, corev1.UnmaskedProcMount)
	validateProfiles(f, security.SeccompProfile, security.AppArmorProfile)
	f.At("cgroupOptions", "mountMode").Forbid(security.CgroupOptions != nil && security.CgroupOptions.MountMode != nil, "Docker decides how cgroups are mounted")
	if escalate := security.AllowPrivilegeEscalation; escalate != nil && !*escalate {
		f.Want(security.Privileged == nil || !*security.Privileged, security, "cannot set `allowPrivilegeEscalation` to false and `privileged` to true")
		f.Want(security.Capabilities == nil || !slices.Contains(security.Capabilities.Add, "CAP_SYS_ADMIN"), security,
			"cannot set `allowPrivilegeEscalation` to false and `capabilities.Add` CAP_SYS_ADMIN")
	}
}

func validateID(f check.Field, id *int64) { f.Between(id, 0, 1<<31-1) }

func validateProfiles(f check.Field, seccomp *corev1.SeccompProfile, appArmor *corev1.AppArmorProfile) {
	if seccomp != nil {
		validateProfile(f.At("seccompProfile"), string(seccomp.Type), seccomp.LocalhostProfile)
		f.At("seccompProfile", "oci").Forbid(seccomp.OCI != nil, "profiles from a registry are not supported")
		if seccomp.LocalhostProfile != nil {
			f.At("seccompProfile", "localhostProfile").Is(*seccomp.LocalhostProfile, check.RelativePath)
		}
	}
	if appArmor != nil {
		validateProfile(f.At("appArmorProfile"), string(appArmor.Type), appArmor.LocalhostProfile)
		f.At("appArmorProfile", "localhostProfile").Require(appArmor.LocalhostProfile == nil || *appArmor.LocalhostProfile != "")
	}
}

func validateProfile(f check.Field, kind string, localhost *string) {
	f.At("type").RequiredEnum(kind, "Localhost", "RuntimeDefault", "Unconfined")
	if kind == "Localhost" {
		f.At("localhostProfile").Require(localhost != nil)
	} else {
		f.At("localhostProfile").Want(localhost == nil, localhost, "can only be set when the type is Localhost")
	}
}
