// Package datadir guards the folder in which Wherry keeps all its data: one process at a time, and
// only in a format that this build understands.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"wherry.dev/wherry/internal/atomicfile"
)

// Format is the version of everything in the folder, the keys and values in etcd included.
const Format = 1

const formatFile = "format"

// A folder is a server's or a joined node's, by which of these files it has. One with both is a node's
// that is becoming a server.
const (
	ServerFile = "server.json"
	NodeFile   = "node.json"
)

// AgentFolder is the agent's own. The one in it with the data of claims is called VolumesName, and is at VolumesFolder.
const (
	AgentFolder   = "agent"
	VolumesName   = "volumes"
	VolumesFolder = AgentFolder + "/" + VolumesName
)

// A Dir is a data folder that this process holds.
type Dir struct {
	path string
	lock *os.File
}

// Open takes a data folder, creating it if need be. It changes nothing in a folder that it refuses.
func Open(path string) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, unusable(path, err)
	}
	lock, err := os.Open(path)
	if err != nil {
		return nil, unusable(path, err)
	}
	d := &Dir{path: path, lock: lock}
	if err := d.claim(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return d, nil
}

func unusable(path string, err error) error {
	return fmt.Errorf("cannot use %s as the data folder (%w): choose another with --data-dir", path, err)
}

func (d *Dir) claim() error {
	// The kernel drops the lock with the process, so a crash leaves nothing to clean up.
	switch err := syscall.Flock(int(d.lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); {
	case errors.Is(err, syscall.EWOULDBLOCK):
		return fmt.Errorf("another wherry is already running on %s: stop it first, or choose another --data-dir", d.path)
	case err != nil:
		return unusable(d.path, err)
	}
	text, err := os.ReadFile(d.Path(formatFile))
	if errors.Is(err, fs.ErrNotExist) {
		return d.initialize()
	} else if err != nil {
		return unusable(d.path, err)
	}
	switch format, err := strconv.Atoi(strings.TrimSpace(string(text))); {
	case err != nil || format < 1:
		return fmt.Errorf("%s does not hold a format version: restore it from a copy of the data folder", d.Path(formatFile))
	case format > Format:
		return fmt.Errorf("%s has data format %d, and this wherry reads up to %d: upgrade wherry", d.path, format, Format)
	}
	return nil
}

func (d *Dir) initialize() error {
	entries, err := os.ReadDir(d.path)
	if err != nil {
		return unusable(d.path, err)
	}
	for _, entry := range entries {
		if entry.Name() != "lost+found" && !strings.HasPrefix(entry.Name(), atomicfile.TempPrefix) {
			return fmt.Errorf("%s holds files that are not Wherry's, such as %s: choose an empty folder with --data-dir", d.path, entry.Name())
		}
	}
	if err := os.Chmod(d.path, 0o700); err != nil {
		return unusable(d.path, err)
	}
	return atomicfile.Write(d.Path(formatFile), fmt.Appendln(nil, Format), 0o600)
}

// Has reports whether something is in the folder.
func (d *Dir) Has(name string) bool {
	_, err := os.Lstat(d.Path(name))
	return err == nil
}

// Path returns the absolute path of something in the folder.
func (d *Dir) Path(elem ...string) string { return filepath.Join(append([]string{d.path}, elem...)...) }

// Close lets another process take the folder.
func (d *Dir) Close() error { return d.lock.Close() }
