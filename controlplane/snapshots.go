package controlplane

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/controlplane/backup"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/version"
)

// A snapshot is a backup without volumes. Its name sorts by revision, which unlike a clock never goes back.
const (
	snapshotsFolder = "snapshots"
	snapshotName    = "revision-%019d.tar.gz"
	keptSnapshots   = 5
	snapshotAge     = 6 * time.Hour
	snapshotCheck   = 10 * time.Minute
)

func snapshots(dir *datadir.Dir) []string {
	entries, _ := os.ReadDir(dir.Path(snapshotsFolder)) // A folder that cannot be read has none to offer.
	var paths []string
	for _, entry := range entries {
		if _, err := fmt.Sscanf(entry.Name(), snapshotName, new(int64)); err == nil {
			paths = append(paths, dir.Path(snapshotsFolder, entry.Name()))
		}
	}
	return paths
}

func restoreAdvice(dir *datadir.Dir) string {
	if paths := snapshots(dir); len(paths) > 0 {
		return "run wherry backup restore with your latest backup, or with " + paths[len(paths)-1]
	}
	return "run wherry backup restore with your latest backup"
}

func (c *ControlPlane) source() (backup.Source, error) {
	c.saving.Lock()
	defer c.saving.Unlock()
	keys, err := json.Marshal(c.identity.keys)
	return backup.Source{Store: c.client, Keys: keys, Node: cmp.Or(c.identity.Node, c.opts.NodeName)}, err
}

// startUpkeep takes a snapshot before a new build touches the store, and so before any change of its format.
func (c *ControlPlane) startUpkeep(ctx context.Context, isNew bool) error {
	if !c.opts.Upkeep {
		return nil
	}
	if build := version.Wherry(); c.identity.Build != build {
		// A store that has just been restored has its backup.
		if !isNew && (!c.identity.Restored || c.identity.Build != "") {
			c.snapshot(ctx)
		}
		// With no room for even this, the server should still run.
		_ = c.change(func(id *identity) { id.Build = build })
	}
	c.spawn(ctx, "snapshots", func(ctx context.Context) error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(wait.Jitter(snapshotCheck, 0.1)):
			}
			if snapshotIsDue(c.opts.Dir, time.Now()) {
				c.snapshot(ctx)
			}
		}
	})
	return c.listenForControl(ctx)
}

func snapshotIsDue(dir *datadir.Dir, now time.Time) bool {
	paths := snapshots(dir)
	if len(paths) == 0 {
		return true
	}
	newest, err := os.Stat(paths[len(paths)-1])
	return err != nil || now.Sub(newest.ModTime()).Abs() >= snapshotAge
}

func (c *ControlPlane) snapshot(ctx context.Context) {
	if err := c.writeSnapshot(ctx); err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot take a snapshot")
	}
}

// writeSnapshot does nothing if the store is as the newest one has it.
func (c *ControlPlane) writeSnapshot(ctx context.Context) error {
	dir := c.opts.Dir
	revision, err := backup.Revision(ctx, c.client)
	if err != nil {
		return err
	}
	name := filepath.Join(snapshotsFolder, fmt.Sprintf(snapshotName, revision))
	if dir.Has(name) {
		return nil
	}
	source, err := c.source()
	if err != nil {
		return err
	}
	source.Local = true
	// A crash may have left half a snapshot.
	partial, _ := filepath.Glob(dir.Path(snapshotsFolder, atomicfile.TempPrefix+"*"))
	if err := os.MkdirAll(dir.Path(snapshotsFolder), 0o700); err != nil {
		return err
	}
	if err := atomicfile.Stream(dir.Path(name), 0o600, func(file *os.File) error {
		return source.Write(ctx, sparing{file, dir.Path()})
	}); err != nil {
		return err
	}
	paths := snapshots(dir)
	for _, old := range slices.Concat(partial, paths[:max(len(paths)-keptSnapshots, 0)]) {
		if err := os.Remove(old); err != nil {
			return err
		}
	}
	return nil
}

// sparing is a file that stops short of the disk's reserve.
type sparing struct {
	io.Writer
	dir string
}

func (s sparing) Write(b []byte) (int, error) {
	if datadir.FreeBytes(s.dir) < datadir.Reserve {
		return 0, fmt.Errorf("the disk of %s has less than %d MiB free", s.dir, datadir.Reserve>>20)
	}
	return s.Writer.Write(b)
}
