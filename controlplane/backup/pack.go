package backup

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxXattrBytes is Linux's limit for a value, and for the list of names.
const maxXattrBytes = 64 << 10

// A packer copies one folder, which pods may be changing meanwhile. No link that they make leads it outside.
type packer struct {
	archive writer
	root    *os.Root
	prefix  string
	// linked holds the first name of each file that has several.
	linked map[uint64]string
	buffer []byte
}

func (w writer) addFolder(ctx context.Context, prefix, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	p := packer{archive: w, root: root, prefix: prefix, linked: map[uint64]string{}, buffer: make([]byte, maxXattrBytes)}
	return p.add(ctx, ".")
}

// add takes a file that has vanished for one that was deleted before the backup. Sockets and devices hold no data.
func (p packer) add(ctx context.Context, name string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	info, err := p.root.Lstat(name)
	switch {
	case err != nil:
	case info.IsDir() || info.Mode().IsRegular():
		err = p.addOpened(ctx, name)
	case info.Mode().Type() == fs.ModeSymlink:
		var target string
		if target, err = p.root.Readlink(name); err == nil {
			err = p.archive.WriteHeader(p.header(name, info, target))
		}
	case info.Mode().Type() == fs.ModeNamedPipe:
		err = p.archive.WriteHeader(p.header(name, info, ""))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (p packer) header(name string, info fs.FileInfo, target string) *tar.Header {
	header, _ := tar.FileInfoHeader(numericOwner{info}, target) // It fails only for a socket.
	header.Name, header.Format = path.Join(p.prefix, name), tar.FormatPAX
	return header
}

// numericOwner keeps this host's user names out: they mean nothing in a container.
type numericOwner struct{ fs.FileInfo }

func (numericOwner) Uname() (string, error) { return "", nil }
func (numericOwner) Gname() (string, error) { return "", nil }

func (p packer) addOpened(ctx context.Context, name string) error {
	// It may have become a pipe by now.
	file, err := p.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || (!info.IsDir() && !info.Mode().IsRegular()) {
		return err
	}
	header := p.header(name, info, "")
	header.PAXRecords = p.xattrs(file)
	if stat := info.Sys().(*syscall.Stat_t); !info.IsDir() && stat.Nlink > 1 {
		if first, seen := p.linked[stat.Ino]; seen {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
		} else {
			p.linked[stat.Ino] = header.Name
		}
	}
	if err := p.archive.WriteHeader(header); err != nil {
		return err
	}
	if !info.IsDir() {
		// The header has promised a size, which a file that shrinks must still fill.
		_, err := io.CopyN(p.archive, io.MultiReader(file, zeros{}), header.Size)
		return err
	}
	children, err := file.Readdirnames(0)
	for _, child := range children {
		if err := p.add(ctx, path.Join(name, child)); err != nil {
			return err
		}
	}
	return err
}

type zeros struct{}

func (zeros) Read(b []byte) (int, error) {
	clear(b)
	return len(b), nil
}

// xattrs holds ACLs and capabilities too. The SELinux label belongs to the host.
func (p packer) xattrs(file *os.File) map[string]string {
	size, err := unix.Flistxattr(int(file.Fd()), p.buffer)
	if err != nil {
		return nil // The file system has none.
	}
	records := map[string]string{}
	for name := range strings.SplitSeq(string(p.buffer[:size]), "\x00") {
		if size, err := unix.Fgetxattr(int(file.Fd()), name, p.buffer); err == nil && name != "security.selinux" && !strings.Contains(name, "=") {
			records[xattrPrefix+name] = string(p.buffer[:size])
		}
	}
	return records
}
