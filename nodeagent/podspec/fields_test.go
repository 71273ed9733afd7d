package podspec

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// honoured lists, for each type under PodSpec, the fields that a node acts on. A name in brackets is read or refused by
// the control plane, or means nothing on Linux, and its own fields are not looked into.
var honoured = map[string]string{
	"PodSpec": `volumes initContainers containers ephemeralContainers restartPolicy terminationGracePeriodSeconds
		activeDeadlineSeconds dnsPolicy nodeSelector serviceAccountName nodeName hostNetwork hostPID hostIPC
		shareProcessNamespace securityContext imagePullSecrets hostname subdomain hostAliases priority dnsConfig
		readinessGates runtimeClassName enableServiceLinks overhead setHostnameAsFQDN os resources hostnameOverride
		[serviceAccount] [automountServiceAccountToken] [affinity] [schedulerName] [tolerations] [priorityClassName]
		[preemptionPolicy] [topologySpreadConstraints] [schedulingGates] [schedulingGroup] [evictionResponders] [podNetwork]`,
	"Container":                       containerFields,
	"EphemeralContainerCommon":        containerFields,
	"EphemeralContainer":              "targetContainerName",
	"ContainerPort":                   "name hostPort containerPort protocol hostIP",
	"ContainerResizePolicy":           "resourceName restartPolicy",
	"ContainerRestartRule":            "action exitCodes",
	"ContainerRestartRuleOnExitCodes": "operator values",
	"ResourceRequirements":            "limits requests",

	"EnvFromSource":         "prefix configMapRef secretRef",
	"ConfigMapEnvSource":    "optional",
	"SecretEnvSource":       "optional",
	"EnvVar":                "name value valueFrom",
	"EnvVarSource":          "fieldRef resourceFieldRef configMapKeyRef secretKeyRef fileKeyRef",
	"ObjectFieldSelector":   "[apiVersion] fieldPath",
	"ResourceFieldSelector": "containerName resource divisor",
	"ConfigMapKeySelector":  "key optional",
	"SecretKeySelector":     "key optional",
	"FileKeySelector":       "volumeName path key optional",
	"LocalObjectReference":  "name",

	"Probe":            "initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold terminationGracePeriodSeconds",
	"ProbeHandler":     "exec httpGet tcpSocket grpc",
	"Lifecycle":        "postStart preStop stopSignal",
	"LifecycleHandler": "exec httpGet tcpSocket sleep",
	"ExecAction":       "command",
	"HTTPGetAction":    "path port host scheme httpHeaders protocol",
	"HTTPHeader":       "name value",
	"TCPSocketAction":  "port host",
	"GRPCAction":       "port service mode",
	"SleepAction":      "seconds",

	"PodSecurityContext": `seLinuxOptions runAsUser runAsGroup runAsNonRoot supplementalGroups supplementalGroupsPolicy fsGroup
		sysctls fsGroupChangePolicy seccompProfile appArmorProfile [windowsOptions] [seLinuxChangePolicy]`,
	"SecurityContext": `capabilities privileged seLinuxOptions runAsUser runAsGroup runAsNonRoot readOnlyRootFilesystem
		allowPrivilegeEscalation seccompProfile appArmorProfile [windowsOptions] [cgroupOptions]`,
	"Capabilities":    "add drop",
	"SELinuxOptions":  "user role type level",
	"SeccompProfile":  "type localhostProfile [oci]",
	"AppArmorProfile": "type localhostProfile",
	"Sysctl":          "name value",

	"HostAlias":          "ip hostnames",
	"PodDNSConfig":       "nameservers searches options",
	"PodDNSConfigOption": "name value",
	"PodReadinessGate":   "conditionType",
	"PodOS":              "name",

	"Volume":                            "name",
	"VolumeSource":                      strings.Join(volumeKinds, " "),
	"VolumeProjection":                  strings.Join(projectionKinds, " "),
	"VolumeMount":                       "name readOnly recursiveReadOnly mountPath subPath mountPropagation subPathExpr",
	"EmptyDirVolumeSource":              "medium sizeLimit mode",
	"HostPathVolumeSource":              "path type",
	"NFSVolumeSource":                   "server path readOnly",
	"PersistentVolumeClaimVolumeSource": "claimName readOnly",
	"EphemeralVolumeSource":             "[volumeClaimTemplate]",
	"SecretVolumeSource":                "secretName items defaultMode optional defaultUser",
	"ConfigMapVolumeSource":             "items defaultMode optional defaultUser",
	"DownwardAPIVolumeSource":           "items defaultMode defaultUser",
	"ProjectedVolumeSource":             "sources defaultMode defaultUser",
	"SecretProjection":                  "items optional",
	"ConfigMapProjection":               "items optional",
	"DownwardAPIProjection":             "items",
	"ServiceAccountTokenProjection":     "audience expirationSeconds path user",
	"KeyToPath":                         "key path mode user",
	"DownwardAPIVolumeFile":             "path fieldRef resourceFieldRef mode user",
}

const containerFields = `name image command args workingDir ports envFrom env resources resizePolicy restartPolicy
	restartPolicyRules volumeMounts livenessProbe readinessProbe startupProbe lifecycle terminationMessagePath
	terminationMessagePolicy imagePullPolicy securityContext stdin stdinOnce tty [hostCgroupNamespace]`

// refused lists the fields that a node turns down.
var refused = map[string]string{
	"PodSpec":                  "hostUsers resourceClaims",
	"Container":                "volumeDevices",
	"EphemeralContainerCommon": "volumeDevices",
	"ResourceRequirements":     "claims",
	"SecurityContext":          "procMount",
	"VolumeMount":              "bindMountOptions",
	"VolumeProjection":         "clusterTrustBundle podCertificate",
	"VolumeSource": `gcePersistentDisk awsElasticBlockStore gitRepo iscsi glusterfs rbd flexVolume cinder cephfs flocker fc azureFile
		vsphereVolume quobyte azureDisk photonPersistentDisk portworxVolume scaleIO storageos csi image`,
}

func TestEveryFieldIsHonouredOrRefused(t *testing.T) {
	var walk func(path []reflect.StructField, typ reflect.Type)
	walk = func(path []reflect.StructField, typ reflect.Type) {
		for typ.Kind() == reflect.Pointer || typ.Kind() == reflect.Slice {
			typ = typ.Elem()
		}
		if typ.Kind() != reflect.Struct || typ.PkgPath() != reflect.TypeFor[corev1.Pod]().PkgPath() {
			return
		}
		in := func(lists map[string]string, name string) bool {
			return slices.Contains(strings.Fields(lists[typ.Name()]), name)
		}
		for field := range typ.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			path := append(slices.Clone(path), field)
			switch {
			case field.Anonymous || in(honoured, name):
				walk(path, field.Type)
			case in(refused, name):
				if said := refusalsOf(podWith(path)); !strings.Contains(said, name+":") {
					t.Errorf("%s.%s is listed as refused, but a pod that sets it gets %q", typ.Name(), name, said)
				}
			case !in(honoured, "["+name+"]"):
				t.Errorf("%s.%s is neither honoured nor refused", typ.Name(), name)
			}
		}
	}
	walk(nil, reflect.TypeFor[corev1.PodSpec]())
}

// podWith returns a pod that sets only the field at the end of the path.
func podWith(path []reflect.StructField) *corev1.Pod {
	pod := &corev1.Pod{}
	v := reflect.ValueOf(&pod.Spec).Elem()
	for _, field := range path {
		switch v = v.FieldByIndex(field.Index); v.Kind() {
		case reflect.Pointer:
			v.Set(reflect.New(v.Type().Elem()))
			v = v.Elem()
		case reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
			v = v.Index(0)
		}
	}
	return pod
}

func refusalsOf(pod *corev1.Pod) (said string) {
	all := Refusals(pod, Features{UnsafeSysctls: []string{"net.core.*"}})
	for c := range Containers(pod) {
		if c.Role == Ephemeral {
			all = append(all, ContainerRefusals(pod, c, Features{})...)
		}
	}
	for _, r := range all {
		said += r.String() + "\n"
	}
	return said
}

func TestSomeValuesAreRefused(t *testing.T) {
	sysctl := func(name string, hostNetwork bool) corev1.PodSpec {
		return corev1.PodSpec{HostNetwork: hostNetwork, SecurityContext: &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: name}}}}
	}
	one := func(c corev1.Container) corev1.PodSpec { return corev1.PodSpec{Containers: []corev1.Container{c}} }
	for name, tc := range map[string]struct {
		spec corev1.PodSpec
		want string
	}{
		"safe sysctl":         {sysctl("net/ipv4/tcp_syncookies", false), ""},
		"allowed sysctl":      {sysctl("net.core.somaxconn", false), ""},
		"unsafe sysctl":       {sysctl("kernel.msgmax", false), "--allowed-unsafe-sysctls"},
		"host-wide sysctl":    {sysctl("vm.max_map_count", false), "whole host"},
		"host network sysctl": {sysctl("net.ipv4.tcp_syncookies", true), "host's network"},
		"host users":          {corev1.PodSpec{HostUsers: new(true)}, ""},
		"Windows":             {corev1.PodSpec{OS: &corev1.PodOS{Name: corev1.Windows}}, "spec.os"},
		"pod limits":          {corev1.PodSpec{Resources: &corev1.ResourceRequirements{Limits: corev1.ResourceList{"cpu": resource.MustParse("1")}}}, "spec.resources.limits"},
		"huge pages":          {corev1.PodSpec{Volumes: []corev1.Volume{{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: "HugePages"}}}}, "medium"},
		"AppArmor":            {one(corev1.Container{SecurityContext: &corev1.SecurityContext{AppArmorProfile: &corev1.AppArmorProfile{Type: "RuntimeDefault"}}}), "AppArmor is not enabled"},
		"no AppArmor":         {one(corev1.Container{SecurityContext: &corev1.SecurityContext{AppArmorProfile: &corev1.AppArmorProfile{Type: "Unconfined"}}}), ""},
		"recursive read-only": {one(corev1.Container{VolumeMounts: []corev1.VolumeMount{{RecursiveReadOnly: new(corev1.RecursiveReadOnlyEnabled)}}}), "Docker 25"},
		"restart all":         {one(corev1.Container{RestartPolicyRules: []corev1.ContainerRestartRule{{Action: "RestartAllContainers"}}}), "restartPolicyRules"},
	} {
		if said := refusalsOf(&corev1.Pod{Spec: tc.spec}); !strings.Contains(said, tc.want) || (said == "") != (tc.want == "") {
			t.Errorf("%s: got %q, want %q", name, said, tc.want)
		}
	}
}
