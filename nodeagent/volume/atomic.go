package volume

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"
)

// dataLink leads to the current version of a volume's files. Programs that reload their configuration watch
// for this name to be replaced.
const dataLink = "..data"

type file struct {
	data []byte
	mode fs.FileMode
	user int // or -1
}

func hasData(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, dataLink))
	return err == nil
}

// writeAtomically makes dir show exactly these files. Each name at the top is a link through dataLink, so one
// rename changes them all. Files that are already right are left alone.
func writeAtomically(dir string, files map[string]file, group int) error {
	tops := map[string]bool{}
	for name := range files {
		if !filepath.IsLocal(name) || name == "." || strings.HasPrefix(name, "..") {
			return fmt.Errorf("path %q must be relative, and neither hold nor start with '..'", name)
		}
		top, _, _ := strings.Cut(name, "/")
		tops[top] = true
	}
	dirMode := fs.FileMode(0o755)
	if group >= 0 {
		dirMode |= fs.ModeSetgid
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	version, err := root.Readlink(dataLink)
	if err != nil {
		// As on Kubernetes, the top is open to all, so that subPath folders made in it are too.
		if err := errors.Join(root.Lchown(".", -1, group), root.Chmod(".", dirMode|0o777|fs.ModeSticky)); err != nil {
			return err
		}
	}
	if err != nil || !holds(root, version, files) {
		version = time.Now().UTC().Format("..2006_01_02_15_04_05.000000000")
		if err := writeVersion(root, version, files, dirMode, group); err != nil {
			return errors.Join(err, root.RemoveAll(version))
		}
	}
	return relink(root, version, tops)
}

func holds(root *os.Root, version string, files map[string]file) bool {
	for name, f := range files {
		if data, err := root.ReadFile(path.Join(version, name)); err != nil || !bytes.Equal(data, f.data) {
			return false
		}
	}
	count := 0
	err := fs.WalkDir(root.FS(), version, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			count++
		}
		return err
	})
	return err == nil && count == len(files)
}

func writeVersion(root *os.Root, version string, files map[string]file, dirMode fs.FileMode, group int) error {
	if err := makeDirs(root, version, dirMode, group); err != nil {
		return err
	}
	for name, f := range files {
		name = path.Join(version, name)
		if err := errors.Join(makeDirs(root, path.Dir(name), dirMode, group), root.WriteFile(name, f.data, 0o600)); err != nil {
			return err
		}
		if err := errors.Join(root.Lchown(name, f.user, group), root.Chmod(name, f.mode)); err != nil {
			return err
		}
	}
	const next = dataLink + "_tmp"
	if err := errors.Join(root.RemoveAll(next), root.Symlink(version, next)); err != nil {
		return err
	}
	return root.Rename(next, dataLink)
}

// relink links each top name, and removes old links and versions. Other entries are mount points, and stay.
func relink(root *os.Root, version string, tops map[string]bool) error {
	entries, err := fs.ReadDir(root.FS(), ".")
	errs := []error{err}
	for _, entry := range entries {
		name := entry.Name()
		switch {
		case name == version || name == dataLink:
		case tops[name]:
			delete(tops, name)
		case strings.HasPrefix(name, "..") || entry.Type() == fs.ModeSymlink:
			errs = append(errs, root.RemoveAll(name))
		}
	}
	for name := range tops {
		errs = append(errs, root.Symlink(path.Join(dataLink, name), name))
	}
	return errors.Join(errs...)
}
