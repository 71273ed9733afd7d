package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// mostLinks is the kernel's own limit.
const mostLinks = 40

var errEscapes = errors.New("it leads out of the volume")

// pin returns a handle on the file at rel, which is certain to lie in dir whatever is renamed or linked meanwhile.
func pin(dir, rel string) (*os.File, fs.FileInfo, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, nil, err
	}
	defer root.Close()
	if rel, err = resolve(root, rel); err != nil {
		return nil, nil, err
	}
	f, err := root.OpenFile(rel, unix.O_PATH, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil && info.Mode()&fs.ModeSymlink != 0 { // O_PATH opens a last link itself.
		err = errors.New("it became a link while it was opened")
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return f, info, nil
}

// resolve follows the links in a path, which need not exist. As on Kubernetes, an absolute link is a path on the host,
// and will do if that is in the volume. Nothing outside is looked at. Safety rests on the Root, not on this answer.
func resolve(root *os.Root, rel string) (string, error) {
	done := "."
	for links := 0; rel != ""; {
		var part string
		part, rel, _ = strings.Cut(rel, "/")
		next := path.Join(done, part)
		if !filepath.IsLocal(next) {
			return "", errEscapes
		}
		link, err := root.Readlink(next)
		if err != nil { // It is no link, or else opening it will say what is wrong.
			done = next
			continue
		}
		if links++; links > mostLinks {
			return "", unix.ELOOP
		}
		if path.IsAbs(link) {
			if link, err = relativeTo(root.Name(), link); err != nil {
				return "", err
			}
			done = "."
		}
		rel = link + "/" + rel
	}
	return done, nil
}

// relativeTo knows a volume both by its given path and by its real one.
func relativeTo(dir, link string) (string, error) {
	actual, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return "", err
	}
	for _, prefix := range []string{path.Clean(dir), actual} {
		if rest, ok := strings.CutPrefix(link+"/", strings.TrimSuffix(prefix, "/")+"/"); ok {
			return rest, nil
		}
	}
	return "", errEscapes
}

func fdPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }
