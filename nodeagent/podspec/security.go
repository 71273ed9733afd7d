package podspec

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/engine"
)

// SecurityContext returns the pod's security context, which may be empty.
func SecurityContext(pod *corev1.Pod) corev1.PodSecurityContext {
	return ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
}

// effective fills a container's security context from its pod's.
func effective(pod *corev1.Pod, c *corev1.Container) corev1.SecurityContext {
	outer, sc := SecurityContext(pod), ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
	sc.RunAsUser = cmp.Or(sc.RunAsUser, outer.RunAsUser)
	sc.RunAsGroup = cmp.Or(sc.RunAsGroup, outer.RunAsGroup)
	sc.RunAsNonRoot = cmp.Or(sc.RunAsNonRoot, outer.RunAsNonRoot)
	sc.SELinuxOptions = cmp.Or(sc.SELinuxOptions, outer.SELinuxOptions)
	sc.SeccompProfile = cmp.Or(sc.SeccompProfile, outer.SeccompProfile)
	sc.AppArmorProfile = cmp.Or(sc.AppArmorProfile, outer.AppArmorProfile)
	return sc
}

// Security returns how a container is confined, given its image's user and the node's seccomp profiles.
func Security(pod *corev1.Pod, c *corev1.Container, imageUser string, profiles fs.FS) (engine.Security, error) {
	sc := effective(pod, c)
	s := engine.Security{
		Groups:          extraGroups(pod),
		Privileged:      ptr.Deref(sc.Privileged, false),
		ReadOnlyRoot:    ptr.Deref(sc.ReadOnlyRootFilesystem, false),
		NoNewPrivileges: !ptr.Deref(sc.AllowPrivilegeEscalation, true),
		SELinux:         ptr.Deref(sc.SELinuxOptions, corev1.SELinuxOptions{}),
	}
	if caps := sc.Capabilities; caps != nil {
		s.AddCaps, s.DropCaps = capabilities(caps.Add), capabilities(caps.Drop)
	}
	var err error
	if s.User, err = user(sc, imageUser); err != nil {
		return s, err
	}
	switch p := ptr.Deref(sc.AppArmorProfile, corev1.AppArmorProfile{}); p.Type {
	case corev1.AppArmorProfileTypeUnconfined:
		s.AppArmor = engine.Unconfined
	case corev1.AppArmorProfileTypeLocalhost:
		// Pod Security allows any Localhost profile, so its name must not be a way to have none.
		if s.AppArmor = ptr.Deref(p.LocalhostProfile, ""); s.AppArmor == engine.Unconfined {
			return s, errors.New(`appArmorProfile.localhostProfile "unconfined" is not a profile: use type Unconfined`)
		}
	}
	switch p := ptr.Deref(sc.SeccompProfile, corev1.SeccompProfile{}); p.Type {
	case corev1.SeccompProfileTypeUnconfined:
		s.Seccomp = engine.Unconfined
	case corev1.SeccompProfileTypeLocalhost:
		profile, err := fs.ReadFile(profiles, ptr.Deref(p.LocalhostProfile, ""))
		if err != nil {
			return s, fmt.Errorf("reading seccompProfile.localhostProfile from the node's seccomp folder: %w", err)
		}
		s.Seccomp = string(profile)
	}
	return s, nil
}

func capabilities(list []corev1.Capability) []string {
	var names []string
	for _, c := range list {
		names = append(names, string(c))
	}
	return names
}

func user(sc corev1.SecurityContext, imageUser string) (string, error) {
	name, _, _ := strings.Cut(imageUser, ":")
	name = cmp.Or(name, "0")
	if sc.RunAsUser != nil {
		name = strconv.FormatInt(*sc.RunAsUser, 10)
	}
	if ptr.Deref(sc.RunAsNonRoot, false) {
		// A number beyond 31 bits might wrap to 0 on its way to the kernel.
		switch uid, err := strconv.ParseInt(name, 10, 32); {
		case err != nil || uid < 0:
			return "", fmt.Errorf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root: set runAsUser", name)
		case uid == 0 && sc.RunAsUser != nil:
			return "", errors.New("container has runAsNonRoot and runAsUser is 0")
		case uid == 0:
			return "", errors.New("container has runAsNonRoot and image will run as root: set runAsUser")
		}
	}
	switch {
	case sc.RunAsGroup != nil:
		return name + ":" + strconv.FormatInt(*sc.RunAsGroup, 10), nil
	case sc.RunAsUser != nil:
		return name, nil
	}
	return "", nil
}

// User returns the identity that a container starts with, or nil if part of that comes from files in its image.
func User(pod *corev1.Pod, c *corev1.Container) *corev1.ContainerUser {
	sc := effective(pod, c)
	if sc.RunAsUser == nil || sc.RunAsGroup == nil {
		return nil
	}
	groups := append(extraGroups(pod), *sc.RunAsGroup)
	slices.Sort(groups)
	return &corev1.ContainerUser{Linux: &corev1.LinuxContainerUser{UID: *sc.RunAsUser, GID: *sc.RunAsGroup, SupplementalGroups: slices.Compact(groups)}}
}

func extraGroups(pod *corev1.Pod) []int64 {
	sc := SecurityContext(pod)
	groups := slices.Clone(sc.SupplementalGroups)
	if sc.FSGroup != nil {
		groups = append(groups, *sc.FSGroup)
	}
	return groups
}

// Sysctls returns the pod's kernel settings, with dots between the parts of each name.
func Sysctls(pod *corev1.Pod) map[string]string {
	settings := map[string]string{}
	for _, s := range SecurityContext(pod).Sysctls {
		settings[sysctl.NormalizeName(s.Name)] = s.Value
	}
	return settings
}

// SoleUser returns the runAsUser of the pod's containers, if they all have the same.
func SoleUser(pod *corev1.Pod) *int64 {
	var sole *int64
	for c := range Containers(pod) {
		if c.Role == Ephemeral {
			continue
		}
		user := effective(pod, c.Container).RunAsUser
		if user == nil || sole != nil && *sole != *user {
			return nil
		}
		sole = user
	}
	return sole
}
