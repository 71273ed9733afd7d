// Package volume owns a pod's volumes on the host: it makes them, keeps projected files current, and removes them.
//
// Containers write into these folders and the agent is root, so every path inside a volume is opened through
// an os.Root, which no symbolic link can lead out of.
package volume

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/podspec"
)

// The folders under Set.Dir.
const (
	// emptyDirs and remoteDirs hold a folder for each such volume.
	emptyDirs  = "empty"
	remoteDirs = "nfs"
	// projectedDirs is one tmpfs, so that no Secret or token reaches a disk.
	projectedDirs = "projected"
	subPathDirs   = "subpaths"
	// doneDirs has a file for each volume that has been handed to the pod, and whose ownership is now the pod's affair.
	doneDirs = "done"
)

// A Set is the volumes of one pod. Its methods may be called concurrently.
type Set struct {
	// Dir is the Set's own folder. It must have no symbolic link in its path.
	Dir     string
	Client  corev1client.CoreV1Interface
	Objects podspec.Objects
	// Allocatable returns the node's resources.
	Allocatable func() corev1.ResourceList
	// SELinux has volumes labelled for containers, apart from those that others own: hostPath and NFS.
	SELinux bool

	// work is held while volumes are set up, which may take long. It guards tokens.
	work   sync.Mutex
	tokens map[tokenKey]token

	mu    sync.Mutex
	ready map[string]Volume
}

// Volume is a volume that is ready for use.
type Volume struct {
	Name     string
	Path     string
	ReadOnly bool
	// Claim names the PersistentVolumeClaim behind it, if any.
	Claim string
	// OnDisk says that it counts as the pod's ephemeral storage.
	OnDisk bool

	projected bool
}

// Get returns a volume if it is ready.
func (s *Set) Get(name string) (Volume, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v, ok := s.ready[name]
	return v, ok
}

// Prepare makes ready every volume of the pod that is not.
func (s *Set) Prepare(ctx context.Context, pod *corev1.Pod) error {
	s.work.Lock()
	defer s.work.Unlock()
	return s.each(pod, func(spec *corev1.Volume) error {
		if _, ok := s.Get(spec.Name); ok {
			return nil
		}
		return s.setUp(ctx, pod, spec)
	})
}

// Refresh brings projected files up to date, and says when a token next needs it, if ever.
// It also takes over the volumes that an earlier agent made.
func (s *Set) Refresh(ctx context.Context, pod *corev1.Pod) (next time.Time, err error) {
	s.work.Lock()
	defer s.work.Unlock()
	err = s.each(pod, func(spec *corev1.Volume) error {
		if v, ok := s.Get(spec.Name); ok && !v.projected {
			return nil
		}
		return s.setUp(ctx, pod, spec)
	})
	return s.nextRenewal(), err
}

func (s *Set) each(pod *corev1.Pod, do func(*corev1.Volume) error) error {
	var errs []error
	for i := range pod.Spec.Volumes {
		if err := do(&pod.Spec.Volumes[i]); err != nil {
			errs = append(errs, fmt.Errorf("volume %q: %w", pod.Spec.Volumes[i].Name, err))
		}
	}
	return errors.Join(errs...)
}

func (s *Set) setUp(ctx context.Context, pod *corev1.Pod, spec *corev1.Volume) (err error) {
	if filepath.Base(spec.Name) != spec.Name || !filepath.IsLocal(spec.Name) {
		return errors.New("its name is not a file name")
	}
	v := Volume{Name: spec.Name}
	switch {
	case spec.EmptyDir != nil:
		v.Path, v.OnDisk = s.path(emptyDirs, v.Name), spec.EmptyDir.Medium != corev1.StorageMediumMemory
		if err = s.emptyDir(pod, v, spec.EmptyDir); err == nil {
			err = s.label(v.Path)
		}
	case spec.HostPath != nil:
		v.Path, err = spec.HostPath.Path, hostPath(spec.HostPath)
	case spec.NFS != nil:
		v.Path, v.ReadOnly = s.path(remoteDirs, v.Name), spec.NFS.ReadOnly
		err = mountNFS(ctx, v.Path, spec.NFS, nil)
	case spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil:
		v, err = s.claim(ctx, pod, spec)
	default:
		v.Path, v.ReadOnly, v.projected = s.path(projectedDirs, v.Name), true, true
		if err = s.project(ctx, pod, v.Path, spec); hasData(v.Path) {
			// Files that were once written stay in use, even if their source has gone.
			s.add(v)
		}
	}
	if err == nil {
		s.add(v)
	}
	return err
}

func (s *Set) add(v Volume) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ready == nil {
		s.ready = map[string]Volume{}
	}
	s.ready[v.Name] = v
}

func (s *Set) path(parts ...string) string {
	return filepath.Join(append([]string{s.Dir}, parts...)...)
}

// once does something to a volume before its first use by the pod.
func (s *Set) once(name string, do func() error) error {
	marker := s.path(doneDirs, name)
	if _, err := os.Stat(marker); err == nil {
		return nil
	}
	if err := do(); err != nil {
		return err
	}
	return touch(marker)
}

func touch(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o600)
}

func (s *Set) emptyDir(pod *corev1.Pod, v Volume, spec *corev1.EmptyDirVolumeSource) error {
	mode, group := uint32(ptr.Deref(spec.Mode, 0o777)), int64(0)
	if fsGroup := podspec.SecurityContext(pod).FSGroup; fsGroup != nil {
		mode, group = mode|unix.S_ISGID|0o770, *fsGroup
	}
	if !v.OnDisk {
		return mountTmpfs(v.Path, fmt.Sprintf("mode=%o,gid=%d,size=%d", mode, group, s.memorySize(pod, spec)))
	}
	if err := os.MkdirAll(v.Path, 0o700); err != nil {
		return err
	}
	return s.once(v.Name, func() error {
		return errors.Join(os.Chown(v.Path, -1, int(group)), unix.Chmod(v.Path, mode))
	})
}

// memorySize is the least of the volume's limit, the pod's, and the node's memory.
func (s *Set) memorySize(pod *corev1.Pod, spec *corev1.EmptyDirVolumeSource) int64 {
	allocatable := s.Allocatable()
	size := allocatable.Memory().Value()
	if limit, ok := podspec.Limit(pod, corev1.ResourceMemory); ok {
		size = min(size, limit)
	}
	if spec.SizeLimit != nil && spec.SizeLimit.Sign() > 0 {
		size = min(size, spec.SizeLimit.Value())
	}
	return size
}

// largestFile bounds what ReadFile takes from a container.
const largestFile = 1 << 20

// ReadFile reads a small regular file from a volume.
func (s *Set) ReadFile(volume, path string) ([]byte, error) {
	v, ok := s.Get(volume)
	if !ok {
		return nil, errors.New("the pod has no such volume")
	}
	// The look comes first because merely opening a device or a pipe can have effects.
	pinned, info, err := pin(v.Path, path)
	if err != nil {
		return nil, err
	}
	defer pinned.Close()
	if !info.Mode().IsRegular() || info.Size() > largestFile {
		return nil, errors.New("it is not a regular file of at most 1 MiB")
	}
	f, err := os.Open(fdPath(pinned))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, largestFile))
}

// Release unmounts and deletes what the Set made. Nothing that was mounted into it is deleted.
func (s *Set) Release() error {
	s.work.Lock()
	defer s.work.Unlock()
	s.mu.Lock()
	s.ready, s.tokens = nil, nil
	s.mu.Unlock()
	if _, err := os.Lstat(s.Dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := unmountUnder(s.Dir); err != nil {
		return err
	}
	return os.RemoveAll(s.Dir)
}
