package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

// Exists reports whether a folder holds a member.
func Exists(dir string) bool {
	_, err := os.Stat(datadir.ToBackendFileName(dir))
	return err == nil && wal.Exist(datadir.ToWALDir(dir))
}

// checkDatabase finds damage before etcd does, which panics on a goroutine of its own. So does bbolt's own check.
func checkDatabase(dir string) error {
	path := datadir.ToBackendFileName(dir)
	info, err := os.Stat(path)
	if err != nil || info.Size() == 0 {
		return nil
	}
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if err != nil {
		return err
	}
	defer db.Close()
	// The file is mapped into memory, where a page that is out of bounds would otherwise end the process.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	return db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return fmt.Errorf("%s is cut short", filepath.Base(path))
		}
		return tx.ForEach(checkBucket)
	})
}

func checkBucket(name []byte, bucket *bbolt.Bucket) error {
	var previous []byte
	return bucket.ForEach(func(key, value []byte) error {
		if bytes.Compare(previous, key) >= 0 {
			return errors.New("its keys are out of order")
		}
		if previous = key; !bytes.Equal(name, schema.Key.Name()) {
			return nil
		}
		var record mvccpb.KeyValue
		if proto.Unmarshal(value, &record) != nil || len(record.Key) == 0 {
			return errors.New("a record cannot be read")
		}
		return nil
	})
}

// Create makes an empty member whose history begins after a revision.
func Create(ctx context.Context, config Config, revision int64) (*Member, error) {
	m, err := Open(ctx, config)
	if err != nil {
		return nil, err
	}
	m.Close()
	// etcd takes up its count from the last compaction, if no key is newer.
	database := backend.NewDefaultBackend(zap.NewNop(), datadir.ToBackendFileName(config.Dir))
	tx := database.BatchTx()
	tx.LockOutsideApply()
	mvcc.UnsafeSetFinishedCompact(tx, revision)
	tx.Unlock()
	if err := database.Close(); err != nil {
		return nil, err
	}
	return Open(ctx, config)
}
