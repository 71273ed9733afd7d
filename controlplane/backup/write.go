package backup

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/version"
)

// quorumTimeout is how long the other servers have to confirm that this one is up to date.
const quorumTimeout = 5 * time.Second

// A Source is a running server.
type Source struct {
	Store clientv3.KV
	// Keys is JSON.
	Keys []byte
	Node string
	// Volumes is the folder of this host's volumes, or empty to leave their data out.
	Volumes string
	// Local spares asking the other servers for the latest state.
	Local bool
}

// Write writes an archive of the store as it is at one revision. Files are copied after that, one by one.
func (s Source) Write(ctx context.Context, w io.Writer) error {
	manifest, err := s.describe(ctx)
	if err != nil {
		return fmt.Errorf("reading the store: %w", err)
	}
	compressed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
	sum := sha256.New()
	archive := writer{tar.NewWriter(io.MultiWriter(compressed, sum)), manifest.Time}
	if err := errors.Join(archive.addJSON(manifestEntry, manifest), archive.add(keysEntry, s.Keys)); err != nil {
		return err
	}
	pages := 0
	if err := s.scan(ctx, "/", manifest.Revision, func(page []Record) error {
		pages++
		return archive.addJSON(fmt.Sprintf("%s%06d.json", statePrefix, pages), page)
	}); err != nil {
		return fmt.Errorf("copying the store: %w", err)
	}
	for _, volume := range manifest.Volumes {
		if volume.Omitted != "" {
			continue
		}
		if err := archive.addFolder(ctx, volumesPrefix+volume.Name, filepath.Join(s.Volumes, volume.Name)); err != nil {
			return fmt.Errorf("copying volume %s: %w", volume.Name, err)
		}
	}
	if err := archive.begin(checksumEntry, 2*sha256.Size); err != nil {
		return err
	}
	_, err = fmt.Fprintf(archive, "%x", sum.Sum(nil))
	return errors.Join(err, archive.Close(), compressed.Close())
}

// Revision is the store's, as far as this server knows.
func Revision(ctx context.Context, kv clientv3.KV) (int64, error) {
	return revision(ctx, kv, clientv3.WithSerializable())
}

func revision(ctx context.Context, kv clientv3.KV, opts ...clientv3.OpOption) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, quorumTimeout)
	defer cancel()
	response, err := kv.Get(ctx, "/", opts...)
	if err != nil {
		return 0, err
	}
	return response.Header.Revision, nil
}

func (s Source) describe(ctx context.Context) (m Manifest, err error) {
	m = Manifest{Format: datadir.Format, Build: version.Wherry(), Time: time.Now().UTC().Truncate(time.Second), Node: s.Node}
	if !s.Local {
		m.Revision, err = revision(ctx, s.Store)
		m.Isolated = err != nil
	}
	if m.Revision == 0 {
		if m.Revision, err = Revision(ctx, s.Store); err != nil {
			return m, err
		}
	}
	err = s.scan(ctx, store.Key(corev1.Resource("persistentvolumes"), "")+"/", m.Revision, func(page []Record) error {
		for _, record := range page {
			var volume corev1.PersistentVolume
			if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(record.Value, nil, &volume); err != nil {
				return fmt.Errorf("%s: %w", record.Key, err)
			}
			described := Volume{Name: volume.Name, Omitted: s.whyOmit(&volume)}
			if claim := volume.Spec.ClaimRef; claim != nil {
				described.Claim = claim.Namespace + "/" + claim.Name
			}
			m.Volumes = append(m.Volumes, described)
		}
		return nil
	})
	return m, err
}

func (s Source) whyOmit(volume *corev1.PersistentVolume) string {
	switch node := volume.Labels[cluster.VolumeNodeLabel]; {
	case node == "":
		return "Wherry does not keep its data"
	case node != cluster.VolumeNode(s.Node):
		return "it is on node " + node
	case s.Volumes == "":
		return "volumes were left out"
	}
	if _, err := os.Stat(filepath.Join(s.Volumes, volume.Name)); err != nil {
		return err.Error()
	}
	return ""
}

// scan visits the records under a prefix. Those of the roster are left out: a restored cluster has other servers.
func (s Source) scan(ctx context.Context, prefix string, revision int64, visit func([]Record) error) error {
	for from, more := prefix, true; more; {
		response, err := s.Store.Get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)),
			clientv3.WithRev(revision), clientv3.WithLimit(pageRecords), clientv3.WithSerializable())
		if err != nil {
			return err
		}
		var page []Record
		for _, kv := range response.Kvs {
			if from = string(kv.Key) + "\x00"; !strings.HasPrefix(from, roster.Prefix) {
				page = append(page, Record{Key: string(kv.Key), Value: kv.Value, Expires: kv.Lease != 0})
			}
		}
		if err := visit(page); err != nil {
			return err
		}
		more = response.More
	}
	return nil
}

type writer struct {
	*tar.Writer
	time time.Time
}

func (w writer) begin(name string, size int) error {
	return w.WriteHeader(&tar.Header{Name: name, Size: int64(size), Mode: 0o600, ModTime: w.time})
}

func (w writer) add(name string, content []byte) error {
	if err := w.begin(name, len(content)); err != nil {
		return err
	}
	_, err := w.Write(content)
	return err
}

func (w writer) addJSON(name string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return w.add(name, content)
}
