package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const (
	labelAttribute = "security.selinux"
	// containerLabel is what Docker gives a volume with the option z. It has no categories, so a claim stays open to
	// the next pod, which gets other ones.
	containerLabel = "system_u:object_r:container_file_t:s0"
)

// label lets containers that SELinux confines use a file.
func (s *Set) label(path string) error {
	if !s.SELinux {
		return nil
	}
	// A file system that takes no labels has one for all its files, which is for its owner to choose.
	if err := unix.Setxattr(path, labelAttribute, []byte(containerLabel), 0); err != nil && !errors.Is(err, unix.ENOTSUP) && !errors.Is(err, unix.EROFS) {
		return fmt.Errorf("labelling for SELinux: %w", err)
	}
	return nil
}

// labelTree labels a volume before the pod first uses it. Files that are made later take the label of their folder.
func (s *Set) labelTree(ctx context.Context, v Volume) error {
	if !s.SELinux {
		return nil
	}
	root, err := os.OpenRoot(v.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	return fs.WalkDir(root.FS(), ".", func(path string, _ fs.DirEntry, err error) error {
		var f *os.File
		if err == nil {
			// Through this handle a link is labelled itself, and not what it leads to.
			f, err = root.OpenFile(path, unix.O_PATH, 0)
		}
		if err == nil {
			err = errors.Join(s.label(fdPath(f)), f.Close())
		}
		if errors.Is(err, fs.ErrNotExist) { // Another pod may be at work here.
			err = nil
		}
		return errors.Join(err, ctx.Err())
	})
}
