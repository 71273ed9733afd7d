package compose

import (
	"cmp"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"
)

func (t *translation) resources() {
	given := ptr.Deref(t.Deploy, types.DeployConfig{}).Resources
	t.screen(t.path+".deploy.resources.limits", given.Limits, "cpus memory")
	t.screen(t.path+".deploy.resources.reservations", given.Reservations, "cpus memory")
	limits, reserved := ptr.Deref(given.Limits, types.Resource{}), ptr.Deref(given.Reservations, types.Resource{})
	cores := func(n float32) *resource.Quantity {
		return resource.NewMilliQuantity(int64(math.Round(float64(n)*1000)), resource.DecimalSI)
	}
	r := corev1.ResourceRequirements{Limits: corev1.ResourceList{}, Requests: corev1.ResourceList{}}
	set := func(name corev1.ResourceName, limit, request *resource.Quantity) {
		if !limit.IsZero() {
			r.Limits[name] = *limit
		}
		// A request that is left out becomes the limit, which Docker never reserves.
		if !limit.IsZero() || !request.IsZero() {
			r.Requests[name] = *request
		}
	}
	set(corev1.ResourceCPU, cores(cmp.Or(float32(limits.NanoCPUs), t.CPUS)), cores(float32(reserved.NanoCPUs)))
	set(corev1.ResourceMemory, quantity(cmp.Or(limits.MemoryBytes, t.MemLimit)), quantity(cmp.Or(reserved.MemoryBytes, t.MemReservation)))
	t.container.Resources = r
}

func quantity(n types.UnitBytes) *resource.Quantity {
	return resource.NewQuantity(int64(n), resource.BinarySI)
}

func capabilities(names []string) (list []corev1.Capability) {
	for _, name := range names {
		list = append(list, corev1.Capability(strings.TrimPrefix(strings.ToUpper(name), "CAP_")))
	}
	return list
}

func (t *translation) confine() {
	var sc corev1.SecurityContext
	if t.Privileged {
		sc.Privileged = new(true)
	}
	if t.ReadOnly {
		sc.ReadOnlyRootFilesystem = new(true)
	}
	if len(t.CapAdd)+len(t.CapDrop) > 0 {
		sc.Capabilities = &corev1.Capabilities{Add: capabilities(t.CapAdd), Drop: capabilities(t.CapDrop)}
	}
	for _, option := range t.SecurityOpt {
		switch name, value, _ := strings.Cut(strings.Replace(option, "=", ":", 1), ":"); {
		case name == "no-new-privileges":
			sc.AllowPrivilegeEscalation = new(value == "false")
		case name == "seccomp" && value == "unconfined":
			sc.SeccompProfile = &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeUnconfined}
		case name == "apparmor" && value == "unconfined":
			sc.AppArmorProfile = &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined}
		case name == "apparmor":
			sc.AppArmorProfile = &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeLocalhost, LocalhostProfile: &value}
		default:
			t.refuse(t.path+".security_opt", "%s is not translated", option)
		}
	}
	if user, group, _ := strings.Cut(t.User, ":"); t.User != "" {
		sc.RunAsUser, sc.RunAsGroup = t.id("user", user, t.image.Users), t.id("user", group, t.image.Groups)
	}
	if sc != (corev1.SecurityContext{}) {
		t.container.SecurityContext = &sc
	}
}

// identify sets what belongs to the whole pod.
func (t *translation) identify() {
	var sc corev1.PodSecurityContext
	for _, group := range t.GroupAdd {
		sc.SupplementalGroups = append(sc.SupplementalGroups, ptr.Deref(t.id("group_add", group, t.image.Groups), 0))
	}
	for _, name := range sortedKeys(t.Sysctls) {
		sc.Sysctls = append(sc.Sysctls, corev1.Sysctl{Name: name, Value: t.Sysctls[name]})
	}
	if !reflect.ValueOf(sc).IsZero() {
		t.pod.SecurityContext = &sc
	}
	t.pod.HostPID, t.pod.HostIPC = t.onHost("pid", t.Pid), t.Ipc != "private" && t.onHost("ipc", t.Ipc)
}

func (t *translation) onHost(key, mode string) bool {
	if mode == "host" {
		t.pin(key)
	} else if mode != "" {
		t.refuse(t.path+"."+key, "a service shares a namespace only with the host, and not by %s", mode)
	}
	return mode == "host"
}

// id returns the number of a user or group, since a pod takes no name.
func (t *translation) id(key, name string, known map[string]int64) *int64 {
	if number, err := strconv.ParseInt(name, 10, 64); err == nil {
		return &number
	}
	if number, ok := known[name]; ok || name == "root" {
		return &number
	}
	switch {
	case name == "" || t.host.Images == nil:
	case t.image.ID == "":
		t.refuse(t.path+"."+key, "the number of %s is in the image, which is not on this machine; pull or build it, or give the number", name)
	default:
		t.refuse(t.path+"."+key, "the image does not know %s", name)
	}
	return nil
}
