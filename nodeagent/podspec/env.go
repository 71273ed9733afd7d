package podspec

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
)

// Objects reads the ConfigMaps and Secrets of a pod's namespace.
type Objects interface {
	ConfigMap(ctx context.Context, name string) (*corev1.ConfigMap, error)
	Secret(ctx context.Context, name string) (*corev1.Secret, error)
}

// Env is all that a container's environment may draw on.
type Env struct {
	Pod     *corev1.Pod
	Objects Objects
	// Services holds the variables of ServiceEnv.
	Services    map[string]string
	Allocatable corev1.ResourceList
	HostIP      netip.Addr
	// PodIP waits for the pod's network. Few pods ask, so most containers are made while it is set up.
	PodIP func(context.Context) (netip.Addr, error)
	// ReadFile reads from one of the pod's volumes.
	ReadFile func(volume, path string) ([]byte, error)
}

// errAbsent marks an optional source that is not there.
var errAbsent = errors.New("absent")

// Resolve returns the container's variables. An error names objects and keys, never values.
func (e Env) Resolve(ctx context.Context, c *corev1.Container) (map[string]string, error) {
	vars := map[string]string{}
	maps.Copy(vars, e.Services)
	for _, from := range c.EnvFrom {
		var data map[string]string
		var err error
		switch {
		case from.ConfigMapRef != nil:
			data, err = e.configMap(ctx, from.ConfigMapRef.Name, from.ConfigMapRef.Optional)
		case from.SecretRef != nil:
			data, err = e.secret(ctx, from.SecretRef.Name, from.SecretRef.Optional)
		}
		if err != nil && !errors.Is(err, errAbsent) {
			return nil, err
		}
		for key, value := range data {
			vars[from.Prefix+key] = value
		}
	}
	for _, v := range c.Env {
		if v.ValueFrom == nil {
			vars[v.Name] = Expand(v.Value, vars)
			continue
		}
		switch value, err := e.valueFrom(ctx, c.Name, v.ValueFrom); {
		case err == nil:
			vars[v.Name] = value
		case !errors.Is(err, errAbsent):
			return nil, err
		}
	}
	for name, value := range vars {
		// The runtime would refuse it too, but some versions quote the value as they do.
		if strings.ContainsRune(value, 0) {
			return nil, fmt.Errorf("the value of the variable %s holds a NUL byte: mount it as a file instead", name)
		}
	}
	return vars, nil
}

func (e Env) valueFrom(ctx context.Context, container string, from *corev1.EnvVarSource) (string, error) {
	switch {
	case from.FieldRef != nil:
		switch from.FieldRef.FieldPath {
		case "status.hostIP", "status.hostIPs":
			return e.HostIP.String(), nil
		case "status.podIP", "status.podIPs":
			addr, err := e.PodIP(ctx)
			return addr.String(), err
		}
		return Field(e.Pod, from.FieldRef.FieldPath)
	case from.ResourceFieldRef != nil:
		return ResourceField(e.Pod, container, from.ResourceFieldRef, e.Allocatable)
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		data, err := e.configMap(ctx, ref.Name, ref.Optional)
		if err != nil {
			return "", err
		}
		return pick(data, ref.Key, ref.Optional, "ConfigMap "+e.Pod.Namespace+"/"+ref.Name)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		data, err := e.secret(ctx, ref.Name, ref.Optional)
		if err != nil {
			return "", err
		}
		return pick(data, ref.Key, ref.Optional, "Secret "+e.Pod.Namespace+"/"+ref.Name)
	case from.FileKeyRef != nil:
		ref := from.FileKeyRef
		where := fmt.Sprintf("file %s of volume %s", ref.Path, ref.VolumeName)
		text, err := e.ReadFile(ref.VolumeName, ref.Path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("reading %s: %w", where, err)
		}
		data, err := parseEnvFile(string(text))
		if err != nil {
			return "", fmt.Errorf("reading %s: %w", where, err)
		}
		return pick(data, ref.Key, ref.Optional, where)
	}
	return "", nil
}

func pick(data map[string]string, key string, optional *bool, where string) (string, error) {
	value, ok := data[key]
	switch {
	case ok:
		return value, nil
	case ptr.Deref(optional, false):
		return "", errAbsent
	}
	return "", fmt.Errorf("couldn't find key %s in %s", key, where)
}

func (e Env) configMap(ctx context.Context, name string, optional *bool) (map[string]string, error) {
	cm, err := e.Objects.ConfigMap(ctx, name)
	if err != nil {
		return nil, absentIf(optional, err)
	}
	return cm.Data, nil
}

func (e Env) secret(ctx context.Context, name string, optional *bool) (map[string]string, error) {
	secret, err := e.Objects.Secret(ctx, name)
	if err != nil {
		return nil, absentIf(optional, err)
	}
	data := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data, nil
}

func absentIf(optional *bool, err error) error {
	if ptr.Deref(optional, false) && apierrors.IsNotFound(err) {
		return errAbsent
	}
	return err
}

// parseEnvFile reads lines of NAME='value', blank lines and # comments. A value is literal and may span lines.
func parseEnvFile(text string) (map[string]string, error) {
	vars := map[string]string{}
	for rest := text; ; {
		if rest = strings.TrimLeft(rest, " \t\r\n"); rest == "" {
			return vars, nil
		}
		if rest[0] == '#' {
			_, rest, _ = strings.Cut(rest, "\n")
			continue
		}
		name, quoted, opened := strings.Cut(rest, "='")
		value, after, closed := strings.Cut(quoted, "'")
		tail, next, _ := strings.Cut(after, "\n")
		tail = strings.TrimSpace(tail)
		if !opened || !closed || name == "" || strings.ContainsAny(name, "=\n") || tail != "" && tail[0] != '#' {
			return nil, fmt.Errorf("line %d is not of the form NAME='value'", 1+strings.Count(text[:len(text)-len(rest)], "\n"))
		}
		vars[name], rest = value, next
	}
}

// EnvList returns variables as sorted NAME=value.
func EnvList(vars map[string]string) []string {
	list := make([]string, 0, len(vars))
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		list = append(list, name+"="+vars[name])
	}
	return list
}

// ServiceEnv returns the variables that tell a pod of the given Services, in the manner of Docker's links.
// Of two Services with one name, the later wins.
func ServiceEnv(services []*corev1.Service) map[string]string {
	vars := map[string]string{}
	upper := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	for _, s := range services {
		ip, name := s.Spec.ClusterIP, upper(s.Name)
		if ip == "" || ip == corev1.ClusterIPNone {
			continue
		}
		vars[name+"_SERVICE_HOST"] = ip
		for i, p := range s.Spec.Ports {
			port, protocol := fmt.Sprint(p.Port), strings.ToLower(string(p.Protocol))
			url := protocol + "://" + ip + ":" + port
			if i == 0 {
				vars[name+"_SERVICE_PORT"], vars[name+"_PORT"] = port, url
			}
			if p.Name != "" {
				vars[name+"_SERVICE_PORT_"+upper(p.Name)] = port
			}
			link := name + "_PORT_" + port + "_" + string(p.Protocol)
			vars[link], vars[link+"_PROTO"], vars[link+"_PORT"], vars[link+"_ADDR"] = url, protocol, port, ip
		}
	}
	return vars
}
