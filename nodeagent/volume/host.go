package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/nodeagent/podspec"
)

var hostPathTypes = map[corev1.HostPathType]fs.FileMode{
	corev1.HostPathDirectory: fs.ModeDir, corev1.HostPathDirectoryOrCreate: fs.ModeDir,
	corev1.HostPathFile: 0, corev1.HostPathFileOrCreate: 0,
	corev1.HostPathSocket:  fs.ModeSocket,
	corev1.HostPathCharDev: fs.ModeDevice | fs.ModeCharDevice, corev1.HostPathBlockDev: fs.ModeDevice,
}

func hostPath(spec *corev1.HostPathVolumeSource) error {
	kind := ptr.Deref(spec.Type, corev1.HostPathUnset)
	info, err := os.Stat(spec.Path)
	if errors.Is(err, fs.ErrNotExist) {
		// The mode is set apart from the creation, which the umask narrows.
		switch kind {
		case corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate:
			if err = os.MkdirAll(spec.Path, 0o755); err == nil {
				return os.Chmod(spec.Path, 0o755)
			}
		case corev1.HostPathFileOrCreate:
			var f *os.File
			if f, err = os.OpenFile(spec.Path, os.O_CREATE|os.O_WRONLY, 0o644); err == nil {
				return errors.Join(f.Chmod(0o644), f.Close())
			}
		}
	}
	switch {
	case err != nil:
		return fmt.Errorf("hostPath type check failed: %w", err)
	case kind != corev1.HostPathUnset && info.Mode().Type() != hostPathTypes[kind]:
		return fmt.Errorf("hostPath type check failed: %s is not a %s", spec.Path, strings.TrimSuffix(string(kind), "OrCreate"))
	}
	return nil
}

// claim follows a claim to its PersistentVolume and makes that ready.
func (s *Set) claim(ctx context.Context, pod *corev1.Pod, spec *corev1.Volume) (Volume, error) {
	v := Volume{Name: spec.Name, Claim: pod.Name + "-" + spec.Name}
	if c := spec.PersistentVolumeClaim; c != nil {
		v.Claim, v.ReadOnly = c.ClaimName, c.ReadOnly
	}
	claim, err := s.Client.PersistentVolumeClaims(pod.Namespace).Get(ctx, v.Claim, metav1.GetOptions{})
	switch {
	case err != nil:
		return v, err
	case spec.Ephemeral != nil && !metav1.IsControlledBy(claim, pod):
		return v, fmt.Errorf("claim %s was not made for this pod: delete it, or rename the volume", v.Claim)
	case claim.Spec.VolumeName == "":
		return v, fmt.Errorf("claim %s is not bound yet", v.Claim)
	}
	pv, err := s.Client.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return v, err
	}
	// Anyone may write a volume's name into a claim. Only the volume's own word binds the two.
	if ref := pv.Spec.ClaimRef; ref == nil || ref.UID != claim.UID {
		return v, fmt.Errorf("PersistentVolume %s is not bound to claim %s", pv.Name, v.Claim)
	}

	switch source := pv.Spec.PersistentVolumeSource; {
	case ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock:
		err = errors.New("volumeMode Block is not supported")
	case source.NFS != nil:
		v.Path, v.ReadOnly = s.path(remoteDirs, v.Name), v.ReadOnly || source.NFS.ReadOnly
		err = mountNFS(ctx, v.Path, source.NFS, pv.Spec.MountOptions)
	case source.HostPath == nil && source.Local == nil:
		err = fmt.Errorf("%s is not supported: use hostPath, local or nfs", strings.Join(podspec.SetFields(source), ", "))
	case len(pv.Spec.MountOptions) > 0:
		err = errors.New("mountOptions are supported only with nfs")
	case source.HostPath != nil:
		v.Path, err = source.HostPath.Path, hostPath(source.HostPath)
	default:
		v.Path = source.Local.Path
		err = s.local(ctx, pod, v)
	}
	if err != nil {
		return v, fmt.Errorf("PersistentVolume %s: %w", pv.Name, err)
	}
	return v, nil
}

func (s *Set) local(ctx context.Context, pod *corev1.Pod, v Volume) error {
	switch info, err := os.Stat(v.Path); {
	case err != nil:
		return err
	case !info.IsDir():
		return fmt.Errorf("local.path %s is not a folder: mount the device on the host and name its mount point", v.Path)
	}
	sc := podspec.SecurityContext(pod)
	return s.once(v.Name, func() error {
		if err := s.labelTree(ctx, v); err != nil || sc.FSGroup == nil || v.ReadOnly {
			return err
		}
		return giveToGroup(ctx, v.Path, int(*sc.FSGroup), ptr.Deref(sc.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch)
	})
}

// giveToGroup lets a group read and write a tree, and makes new files in it the group's.
func giveToGroup(ctx context.Context, dir string, group int, trustRoot bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	give := func(path string, dryRun bool) (needed bool, err error) {
		info, err := root.Lstat(path)
		if err != nil || info.Mode()&fs.ModeSymlink != 0 {
			return false, err
		}
		mode := info.Mode() | 0o660
		if info.IsDir() {
			mode |= fs.ModeSetgid | 0o110
		}
		needed = mode != info.Mode() || int(info.Sys().(*syscall.Stat_t).Gid) != group
		if !needed || dryRun {
			return needed, nil
		}
		return true, errors.Join(root.Lchown(path, -1, group), root.Chmod(path, mode))
	}
	if needed, err := give(".", true); err != nil || trustRoot && !needed {
		return err
	}
	err = fs.WalkDir(root.FS(), ".", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && path != "." {
			_, err = give(path, false)
		}
		if errors.Is(err, fs.ErrNotExist) { // Another pod may be at work here.
			err = nil
		}
		return errors.Join(err, ctx.Err())
	})
	if err == nil {
		_, err = give(".", false) // It comes last, since it vouches for the rest.
	}
	return err
}
