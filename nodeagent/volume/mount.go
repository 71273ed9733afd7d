package volume

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

const nfsTimeout = time.Minute

// mountPoint makes a folder, and reports whether another file system is already mounted on it.
func mountPoint(dir string) (mounted bool, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return false, err
	}
	var own, parent unix.Stat_t
	err = errors.Join(unix.Stat(dir, &own), unix.Stat(filepath.Dir(dir), &parent))
	return own.Dev != parent.Dev, err
}

func mountTmpfs(dir, options string) error {
	if mounted, err := mountPoint(dir); mounted || err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", dir, "tmpfs", unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("mounting a tmpfs: %w", err)
	}
	return nil
}

// mountNFS leaves the choice of version and transport to the host's own mount helper.
func mountNFS(ctx context.Context, dir string, spec *corev1.NFSVolumeSource, options []string) error {
	if mounted, err := mountPoint(dir); mounted || err != nil {
		return err
	}
	helper, err := exec.LookPath("mount.nfs")
	if err != nil {
		return errors.New("the node has no mount.nfs: install nfs-common or nfs-utils")
	}
	server := spec.Server
	if strings.HasPrefix(server, "-") || strings.ContainsAny(server, ", \t\n") {
		return fmt.Errorf("nfs.server %q is not a host", server)
	}
	if strings.Contains(server, ":") && !strings.HasPrefix(server, "[") {
		server = "[" + server + "]"
	}
	access := "rw"
	if spec.ReadOnly {
		access = "ro"
	}
	ctx, cancel := context.WithTimeout(ctx, nfsTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, helper, server+":"+spec.Path, dir, "-o", strings.Join(slices.Concat([]string{access, "retry=0"}, options), ","))
	cmd.WaitDelay = 100 * time.Millisecond // It may leave a daemon holding its output.
	if output, err := cmd.CombinedOutput(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("mounting %s:%s: %w: %s", server, spec.Path, err, bytes.TrimSpace(output))
	}
	return nil
}

// unmountUnder returns nil only when the kernel shows nothing mounted at or below dir, so that a removal
// which follows cannot reach into another file system.
func unmountUnder(dir string) error {
	var failure error
	for range 10 { // Mounts may be stacked.
		table, err := os.ReadFile("/proc/self/mountinfo")
		if err != nil {
			return err
		}
		points := mountsUnder(string(table), dir)
		if len(points) == 0 {
			return nil
		}
		// A parent sorts first and takes its children along, so no path that a container made is followed.
		slices.Sort(points)
		var parent string
		for _, point := range points {
			if parent != "" && within(point, parent) {
				continue
			}
			parent = point
			// Without this, unmounting a bind would also unmount what lies below its source.
			if failure = unix.Mount("", point, "", unix.MS_REC|unix.MS_SLAVE, ""); failure == nil || errors.Is(failure, unix.ESTALE) {
				failure = unix.Unmount(point, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
			}
		}
	}
	return errors.Join(fmt.Errorf("something is still mounted under %s", dir), failure)
}

func within(path, dir string) bool { return path == dir || strings.HasPrefix(path, dir+"/") }

// mountsUnder picks mount points from a table in the format of /proc/self/mountinfo.
func mountsUnder(table, dir string) []string {
	var points []string
	for line := range strings.Lines(table) {
		if fields := strings.SplitN(line, " ", 6); len(fields) == 6 {
			// The kernel adds this suffix once the file that was mounted over is unlinked.
			if point := strings.TrimSuffix(unescape(fields[4]), "//deleted"); within(point, dir) {
				points = append(points, point)
			}
		}
	}
	return points
}

// unescape undoes the kernel's \040 for a space, and the like.
func unescape(field string) string {
	if !strings.Contains(field, `\`) {
		return field
	}
	var out []byte
	for i := 0; i < len(field); i++ {
		if field[i] == '\\' && i+4 <= len(field) {
			if b, err := strconv.ParseUint(field[i+1:i+4], 8, 8); err == nil {
				out, i = append(out, byte(b)), i+3
				continue
			}
		}
		out = append(out, field[i])
	}
	return string(out)
}
