package pods

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/engine"
)

const (
	hostsFile    = "hosts"
	resolvFile   = "resolv.conf"
	hostnameFile = "hostname"
	sandboxFile  = "sandbox"
)

// A podDir is a pod's folder. It is closed to other users, since what lies in it is open to all.
type podDir string

func (m *Manager) dirOf(uid types.UID) podDir { return podDir(filepath.Join(m.Dir, string(uid))) }

func (d podDir) path(name string) string { return filepath.Join(string(d), name) }
func (d podDir) volumes() string         { return d.path("volumes") }

func (d podDir) terminationLog(m engine.Meta) string {
	return d.path(fmt.Sprintf("termination.%s.%d", m.Name, m.Attempt))
}

// write changes a file in place, since a container that has it mounted would not see a rename.
func (d podDir) write(name, text string) error {
	if info, err := os.Stat(d.path(name)); err == nil && info.Size() == int64(len(text)) {
		if old, err := os.ReadFile(d.path(name)); err == nil && string(old) == text {
			return nil
		}
	}
	return writeFile(d.path(name), text, 0o644)
}

func (d podDir) ensure(name string) error {
	if _, err := os.Stat(d.path(name)); err == nil {
		return nil
	}
	return d.write(name, "")
}

// writeFile gives the file its mode whatever the umask.
func writeFile(path, text string, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(path, []byte(text), mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

// A sandboxRecord says which process was wired. The same sandbox with another has been restarted.
type sandboxRecord struct {
	ID  string
	PID int
}

func (d podDir) readSandboxRecord() (r sandboxRecord) {
	text, _ := os.ReadFile(d.path(sandboxFile))
	if _, err := fmt.Sscanf(string(text), "%s %d\n", &r.ID, &r.PID); err != nil {
		return sandboxRecord{}
	}
	return r
}

func (d podDir) writeSandboxRecord(r sandboxRecord) error {
	return d.write(sandboxFile, fmt.Sprintf("%s %d\n", r.ID, r.PID))
}

// logLinks is a folder such as /var/log, under which logs are linked by the names that log shippers expect.
type logLinks string

func (l logLinks) paths(c engine.Container) (inPods, inContainers string) {
	return filepath.Join(string(l), "pods", fmt.Sprintf("%s_%s_%s", c.Namespace, c.Pod, c.PodUID), c.Name, fmt.Sprintf("%d.log", c.Attempt)),
		// A file name has at most 255 bytes.
		filepath.Join(string(l), "containers", fmt.Sprintf("%.251s.log", fmt.Sprintf("%s_%s_%s-%s", c.Pod, c.Namespace, c.Name, c.ID)))
}

func (l logLinks) add(c engine.Container) error {
	inPods, inContainers := l.paths(c)
	return errors.Join(symlink(c.LogPath, inPods), symlink(inPods, inContainers))
}

func symlink(target, link string) error {
	if old, err := os.Readlink(link); err == nil && old == target {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(link), 0o755), removeFile(link)); err != nil {
		return err
	}
	return os.Symlink(target, link)
}

func (l logLinks) remove(c engine.Container) error {
	inPods, inContainers := l.paths(c)
	return errors.Join(removeFile(inContainers), removeFile(inPods))
}

// purge needs only the UID, since no more is known of a pod that was deleted while no agent ran.
func (l logLinks) purge(uid types.UID) error {
	var errs []error
	pods, containers := filepath.Join(string(l), "pods"), filepath.Join(string(l), "containers")
	dirs, _ := os.ReadDir(pods)
	for _, dir := range dirs {
		parts := strings.Split(dir.Name(), "_")
		if len(parts) != 3 || parts[2] != string(uid) {
			continue
		}
		links, _ := os.ReadDir(containers)
		for _, link := range links {
			path := filepath.Join(containers, link.Name())
			if strings.HasPrefix(link.Name(), parts[1]+"_") {
				if target, _ := os.Readlink(path); strings.HasPrefix(target, filepath.Join(pods, dir.Name())+"/") {
					errs = append(errs, removeFile(path))
				}
			}
		}
		errs = append(errs, os.RemoveAll(filepath.Join(pods, dir.Name())))
	}
	return errors.Join(errs...)
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENAMETOOLONG) {
		return err
	}
	return nil
}
