package backup

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// An unpacker writes volumes' files, and nothing outside its folder. Without a folder it drops them.
type unpacker struct {
	root *os.Root
	// folders get their modes and times last, since filling them needs the one and changes the other.
	folders []*tar.Header
}

func newUnpacker(dir string) (u *unpacker, err error) {
	if u = (&unpacker{}); dir != "" {
		u.root, err = os.OpenRoot(dir)
	}
	return u, err
}

func (u *unpacker) close() {
	if u.root != nil {
		_ = u.root.Close()
	}
}

func localName(name string) string { return strings.TrimPrefix(name, volumesPrefix) }

func (u *unpacker) add(header *tar.Header, content io.Reader) (err error) {
	if u.root == nil {
		return nil
	}
	switch name := localName(header.Name); header.Typeflag {
	case tar.TypeDir:
		u.folders = append(u.folders, header)
		return u.root.Mkdir(name, 0o700)
	case tar.TypeLink:
		return u.root.Link(localName(header.Linkname), name)
	case tar.TypeSymlink:
		return errors.Join(u.root.Symlink(header.Linkname, name), u.root.Lchown(name, header.Uid, header.Gid))
	case tar.TypeFifo:
		// The root has no call for this. It has just shown that the folder is inside it, and nobody else writes here.
		if _, err = u.root.Stat(filepath.Dir(name)); err == nil {
			err = unix.Mkfifo(filepath.Join(u.root.Name(), filepath.Dir(name), filepath.Base(name)), 0o600)
		}
	case tar.TypeReg:
		err = u.addFile(name, header.Size, content)
	default:
		err = damaged(fmt.Errorf("%q is of an unknown type", header.Name))
	}
	if err != nil {
		return err
	}
	return u.describe(header)
}

// addFile leaves holes where the content is zeros, so that a sparse file takes no more room than it did.
func (u *unpacker) addFile(name string, size int64, content io.Reader) error {
	file, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	const blockSize = 64 << 10
	buffer := make([]byte, min(size, blockSize))
	for offset := int64(0); offset < size && err == nil; offset += blockSize {
		block := buffer[:min(size-offset, blockSize)]
		if _, err = io.ReadFull(content, block); err == nil && len(bytes.TrimLeft(block, "\x00")) > 0 {
			_, err = file.WriteAt(block, offset)
		}
	}
	return errors.Join(err, file.Truncate(size), file.Close())
}

// describe sets the owner first, since that clears the set-id bits and capabilities.
func (u *unpacker) describe(header *tar.Header) error {
	name := localName(header.Name)
	if err := u.root.Lchown(name, header.Uid, header.Gid); err != nil {
		return err
	}
	for key, value := range header.PAXRecords {
		if attribute, ok := strings.CutPrefix(key, xattrPrefix); ok {
			if err := u.setXattr(name, attribute, value); err != nil {
				return fmt.Errorf("setting %s on %s: %w", attribute, name, err)
			}
		}
	}
	return errors.Join(u.root.Chmod(name, header.FileInfo().Mode()), u.root.Chtimes(name, header.AccessTime, header.ModTime))
}

func (u *unpacker) setXattr(name, attribute, value string) error {
	file, err := u.root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Fsetxattr(int(file.Fd()), attribute, []byte(value), 0)
}

func (u *unpacker) finish() error {
	for _, header := range slices.Backward(u.folders) {
		if err := u.describe(header); err != nil {
			return err
		}
	}
	return nil
}
