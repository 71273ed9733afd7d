package controlplane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/controlplane/backup"
	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

const (
	// stagingFolder is beside the store and beside the volumes, which may be on different disks.
	stagingFolder = ".restoring"
	// revisionJump is more changes than a cluster makes between a backup and its restore.
	revisionJump = 1_000_000_000
	// eventSeconds is the life that records get which had a limited one.
	eventSeconds = 3600
)

// A Restored is the outcome of Restore.
type Restored struct {
	backup.Manifest
	// Aside lists the folders that now hold what was in the way.
	Aside []string
}

// Restore makes a data folder that of a lone server with the cluster in an archive. It deletes nothing.
// stopPods is called before volumes that exist are replaced, since containers would go on writing to the old ones.
func Restore(ctx context.Context, dir *datadir.Dir, archive io.ReadSeeker, stopPods func() error) (Restored, error) {
	if _, err := backup.Verify(archive); err != nil {
		return Restored{}, err
	}
	if _, err := archive.Seek(0, io.SeekStart); err != nil {
		return Restored{}, err
	}
	r := restorer{dir: dir, store: dir.Path(stagingFolder), volumes: dir.Path(datadir.VolumesFolder, stagingFolder)}
	defer func() { _ = r.clean() }() // The next restore tries again.
	if err := errors.Join(r.clean(), os.MkdirAll(r.volumes, 0o700)); err != nil {
		return Restored{}, err
	}
	manifest, err := r.stage(ctx, archive)
	if err != nil {
		return Restored{}, err
	}
	err = r.commit(stopPods)
	return Restored{Manifest: manifest, Aside: r.aside}, err
}

type restorer struct {
	dir *datadir.Dir
	// store and volumes are the staging folders.
	store, volumes string
	identity       identity
	aside          []string
}

func (r *restorer) clean() error { return errors.Join(os.RemoveAll(r.store), os.RemoveAll(r.volumes)) }

func (r *restorer) stage(ctx context.Context, archive io.Reader) (backup.Manifest, error) {
	var member *etcd.Member
	var lease *clientv3.LeaseGrantResponse
	defer func() {
		if member != nil {
			member.Close()
		}
	}()
	manifest, err := backup.Sink{
		Volumes: r.volumes,
		Begin: func(manifest backup.Manifest, keys []byte) (err error) {
			r.identity = identity{ServerID: newName(), HasStore: true, Node: manifest.Node, Restored: true}
			if err := json.Unmarshal(keys, &r.identity.keys); err != nil {
				return err
			}
			// Servers of the old cluster that come back must not be taken for peers.
			r.identity.EtcdCA = pki.KeyPair{}
			// The clock keeps two restores of one backup apart.
			first := max(manifest.Revision+revisionJump, time.Now().UnixMilli())
			config := etcd.Config{Dir: r.store, Name: r.identity.ServerID, Peer: netip.AddrPortFrom(netip.IPv4Unspecified(), cluster.PeerPort)}
			if member, err = etcd.Create(ctx, config, first); err == nil {
				lease, err = member.Client.Grant(ctx, eventSeconds)
			}
			return err
		},
		Records: func(page []backup.Record) error { return put(ctx, member.Client, page, lease.ID) },
	}.Read(archive)
	if err != nil {
		return manifest, err
	}
	// Every version that a client remembers is now too old, so its watch ends and it lists again.
	revision, err := backup.Revision(ctx, member.Client)
	if err == nil && revision > 0 {
		_, err = member.Client.Compact(ctx, revision)
	}
	return manifest, err
}

// put writes records in as few transactions as their size allows.
func put(ctx context.Context, kv clientv3.KV, records []backup.Record, lease clientv3.LeaseID) error {
	for len(records) > 0 {
		var ops []clientv3.Op
		for size := 0; len(records) > 0; records = records[1:] {
			record := records[0]
			if size += len(record.Key) + len(record.Value); size > store.MaxObjectBytes/2 && len(ops) > 0 {
				break
			}
			var opts []clientv3.OpOption
			if record.Expires {
				opts = append(opts, clientv3.WithLease(lease))
			}
			ops = append(ops, clientv3.OpPut(record.Key, string(record.Value), opts...))
		}
		if _, err := kv.Txn(ctx).Then(ops...).Commit(); err != nil {
			return fmt.Errorf("filling the store: %w", err)
		}
	}
	return nil
}

// commit takes the old store away first and puts the new one in last, and there are keys at all times. So after
// a crash in between, a server refuses to start rather than found an empty cluster.
func (r *restorer) commit(stopPods func() error) error {
	staged, err := os.ReadDir(r.volumes)
	if err != nil {
		return err
	}
	var replaced []string
	for _, volume := range staged {
		if r.dir.Has(filepath.Join(datadir.VolumesFolder, volume.Name())) {
			replaced = append(replaced, volume.Name())
		}
	}
	if len(replaced) > 0 {
		if err := stopPods(); err != nil {
			return fmt.Errorf("stopping the pods whose volumes are replaced: %w", err)
		}
	}
	syscall.Sync()

	name := "before-restore-" + time.Now().UTC().Format("2006-01-02T150405.000Z")
	aside := r.dir.Path(name)
	if err := errors.Join(r.setAside(os.Rename, r.dir.Path(etcdFolder), aside), r.setAside(os.Link, r.dir.Path(datadir.ServerFile), aside)); err != nil {
		return err
	}
	if err := r.identity.save(r.dir); err != nil {
		return err
	}
	if err := errors.Join(r.setAside(os.Rename, r.dir.Path(datadir.NodeFile), aside), r.setAside(os.Rename, r.dir.Path(snapshotsFolder), aside)); err != nil {
		return err
	}
	for _, volume := range staged {
		path := r.dir.Path(datadir.VolumesFolder, volume.Name())
		if err := r.setAside(os.Rename, path, r.dir.Path(datadir.VolumesFolder, name)); err != nil {
			return err
		}
		if err := os.Rename(filepath.Join(r.volumes, volume.Name()), path); err != nil {
			return err
		}
	}
	defer syscall.Sync()
	return os.Rename(r.store, r.dir.Path(etcdFolder))
}

func (r *restorer) setAside(move func(from, to string) error, path, folder string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := os.Mkdir(folder, 0o700); err == nil {
		r.aside = append(r.aside, folder)
	}
	return move(path, filepath.Join(folder, filepath.Base(path)))
}
