// Package backup writes and reads the archive of a cluster. It is a gzipped tar file of, in this order:
//
//	manifest.json   a Manifest
//	keys.json       the cluster's keys
//	state/N.json    the store's records, in pages
//	volumes/NAME/   the files of each volume
//	sha256          the checksum of every byte of the tar file before it
//
// Records are copied rather than etcd's files, so the archive is the same for every store and version of etcd.
package backup

import "time"

const (
	manifestEntry = "manifest.json"
	keysEntry     = "keys.json"
	statePrefix   = "state/"
	volumesPrefix = "volumes/"
	checksumEntry = "sha256"

	// xattrPrefix starts the PAX record of an extended attribute, as in GNU tar.
	xattrPrefix = "SCHILY.xattr."

	// pageRecords is how many are read, and later written, at once. With the largest objects a page takes
	// 200 MiB, and nothing but a volume's file may be larger than maxEntryBytes.
	pageRecords   = 100
	maxEntryBytes = 256 << 20
)

// A Manifest says what an archive holds.
type Manifest struct {
	// Format is that of the data folder.
	Format int       `json:"format"`
	Build  string    `json:"build"`
	Time   time.Time `json:"time"`
	// Node is the host that it was made on.
	Node     string `json:"node"`
	Revision int64  `json:"revision"`
	// Isolated says that the server could not ask the others, who may have had later changes.
	Isolated bool     `json:"isolated,omitempty"`
	Volumes  []Volume `json:"volumes,omitempty"`
}

// A Volume is a PersistentVolume of the cluster.
type Volume struct {
	Name  string `json:"name"`
	Claim string `json:"claim,omitempty"`
	// Omitted says why its data is not in the archive, and is empty if it is.
	Omitted string `json:"omitted,omitempty"`
}

// A Record is a key of the store with its value.
type Record struct {
	Key   string `json:"key"`
	Value []byte `json:"value"`
	// Expires marks one that had a time to live.
	Expires bool `json:"expires,omitempty"`
}
