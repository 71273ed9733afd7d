package pods

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/nodeagent/volume"
)

// RemoveFiles removes the mounts, files and log links of all pods in dir, and the log links of some others.
// Their containers must be gone, and no Manager may run.
func RemoveFiles(dir, logDir string, others []types.UID) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	for _, entry := range entries {
		others = append(others, types.UID(entry.Name()))
	}
	for _, uid := range others {
		err = errors.Join(err, logLinks(logDir).purge(uid))
	}
	for _, shared := range []string{"pods", "containers"} {
		_ = os.Remove(filepath.Join(logDir, shared)) // It stays if anyone else has logs there.
	}
	// Nothing that was mounted into a pod is deleted this way.
	return errors.Join(err, (&volume.Set{Dir: dir}).Release())
}
