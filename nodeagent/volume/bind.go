package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/podspec"
)

// Mounts returns what to bind into a container that is about to be made. The volumes must be ready.
// The extra mounts are added unless the container has its own at the same place.
func (s *Set) Mounts(c *corev1.Container, env map[string]string, features podspec.Features, extra []engine.Mount) ([]engine.Mount, error) {
	var mounts, projected []engine.Mount
	for i, m := range c.VolumeMounts {
		v, ok := s.Get(m.Name)
		if !ok {
			return nil, fmt.Errorf("volumeMounts: the pod has no volume %q", m.Name)
		}
		mount := engine.Mount{
			Source: v.Path, Target: path.Join("/", m.MountPath), ReadOnly: m.ReadOnly || v.ReadOnly,
			RecursiveReadOnly: RecursiveReadOnly(m, features), Propagation: ptr.Deref(m.MountPropagation, ""),
		}
		sub, err := subPath(m, env)
		if err == nil && sub != "" {
			mount.Source = s.path(subPathDirs, c.Name+"."+strconv.Itoa(i))
			err = bindSubPath(v, sub, mount.Source)
		}
		if err != nil {
			return nil, fmt.Errorf("subPath of volume %q at %s: %w", m.Name, m.MountPath, err)
		}
		mounts = append(mounts, mount)
		if v.projected {
			projected = append(projected, mount)
		}
	}
	for _, m := range extra {
		if err := s.label(m.Source); err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(mounts, func(own engine.Mount) bool { return own.Target == m.Target }) {
			mounts = append(mounts, m)
		}
	}
	for _, outer := range projected {
		for _, inner := range mounts {
			if err := makeNestedPoint(outer, inner); err != nil {
				return nil, fmt.Errorf("making a place for %s inside %s: %w", inner.Target, outer.Target, err)
			}
		}
	}
	return mounts, nil
}

// RecursiveReadOnly reports whether the mounts below this one are read-only too.
func RecursiveReadOnly(m corev1.VolumeMount, features podspec.Features) bool {
	return m.ReadOnly && features.RecursiveReadOnly &&
		ptr.Deref(m.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled) != corev1.RecursiveReadOnlyDisabled
}

// makeNestedPoint does what the runtime cannot, since the outer volume is read-only in the container.
func makeNestedPoint(outer, inner engine.Mount) error {
	rel, nested := strings.CutPrefix(inner.Target, outer.Target+"/")
	if !nested {
		return nil
	}
	source, err := os.Stat(inner.Source)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(outer.Source)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Stat(rel); err == nil {
		return nil
	}
	if source.IsDir() {
		return makeDirs(root, rel, 0o755, -1)
	}
	return errors.Join(makeDirs(root, path.Dir(rel), 0o755, -1), root.WriteFile(rel, nil, 0o644))
}

// makeDirs is MkdirAll with a mode that the umask does not narrow, and a group unless that is -1.
func makeDirs(root *os.Root, dir string, mode fs.FileMode, group int) error {
	if _, err := root.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDirs(root, path.Dir(dir), mode, group); err != nil {
		return err
	}
	if err := root.Mkdir(dir, 0o700); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(root.Lchown(dir, -1, group), root.Chmod(dir, mode))
}

// subPath's errors never quote the expanded path, which may be made of a Secret.
func subPath(m corev1.VolumeMount, env map[string]string) (string, error) {
	sub := m.SubPath
	if m.SubPathExpr != "" {
		set := map[string]string{}
		for name, value := range env {
			if value != "" {
				set[name] = value
			}
		}
		// A missing value would silently share a folder that was meant to be one pod's own.
		if sub = podspec.Expand(m.SubPathExpr, set); strings.Contains(sub, "$(") && !strings.Contains(m.SubPathExpr, "$$(") {
			return "", fmt.Errorf("subPathExpr %q uses a variable that is missing or empty", m.SubPathExpr)
		}
	}
	if path.IsAbs(sub) || slices.Contains(strings.Split(sub, "/"), "..") {
		return "", errors.New("it must be a relative path without '..'")
	}
	return sub, nil
}

// bindSubPath binds part of a volume at a path of the agent's own. Given the path inside the volume, the engine
// would follow whatever link a container had put there in the meantime.
func bindSubPath(v Volume, sub, target string) (err error) {
	defer func() {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
	}()
	pinned, info, err := pin(v.Path, sub)
	if errors.Is(err, fs.ErrNotExist) {
		if err = makeSubPath(v.Path, sub); err == nil {
			pinned, info, err = pin(v.Path, sub)
		}
	}
	if err != nil {
		return err
	}
	defer pinned.Close()

	if _, err := os.Lstat(target); err == nil { // An earlier attempt used it.
		if err := errors.Join(unmountUnder(target), os.Remove(target)); err != nil {
			return err
		}
	}
	if info.IsDir() {
		err = os.MkdirAll(target, 0o700)
	} else {
		err = touch(target)
	}
	if err != nil {
		return err
	}
	return unix.Mount(fdPath(pinned), target, "", unix.MS_BIND, "")
}

// makeSubPath gives new folders the mode of their volume, so that whoever may write to one may write to the other.
func makeSubPath(dir, sub string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	info, err := root.Stat(".")
	if err != nil {
		return err
	}
	if sub, err = resolve(root, sub); err != nil {
		return err
	}
	return makeDirs(root, sub, info.Mode(), -1)
}
