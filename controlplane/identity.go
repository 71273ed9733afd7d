package controlplane

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

// keys are what all servers of a cluster have in common, apart from the store.
type keys struct {
	Network cluster.Network `json:"network"`

	CA             pki.KeyPair           `json:"ca"`
	FrontProxyCA   pki.KeyPair           `json:"frontProxyCA"`
	EtcdCA         pki.KeyPair           `json:"etcdCA,omitzero"`
	TokenKey       []byte                `json:"tokenKey"`
	EncryptionKeys []store.EncryptionKey `json:"encryptionKeys"`
}

// identity is all that a server cannot make again, apart from the store. It is one file so that it is
// always written whole.
type identity struct {
	ServerID string `json:"serverID"`
	keys

	// HasStore is set once the store exists. From then on, finding none is damage and not a first start.
	HasStore bool `json:"hasStore"`
	// External says that the store is the user's own etcd, and Shared that other servers have had members of it.
	External bool `json:"external,omitempty"`
	Shared   bool `json:"shared,omitempty"`

	// Node is this host's name in the store. After a restore it is that of the host which the backup came from.
	Node     string `json:"node,omitempty"`
	Restored bool   `json:"restored,omitempty"`
	// Build is the version of Wherry that last ran.
	Build string `json:"build,omitempty"`
}

// readIdentity returns nil for a folder that has no server.
func readIdentity(dir *datadir.Dir) (*identity, error) {
	data, err := os.ReadFile(dir.Path(datadir.ServerFile))
	// A folder that has lost both keys and store still has other traces of its server.
	if errors.Is(err, fs.ErrNotExist) && !etcd.Exists(dir.Path(etcdFolder)) && !dir.Has(certificatesFolder) && len(snapshots(dir)) == 0 {
		return nil, nil
	}
	id := &identity{}
	if err == nil {
		err = json.Unmarshal(data, id)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the cluster's keys (%w): %s", err, restoreAdvice(dir))
	}
	return id, nil
}

// Stored returns the node name and the CA certificate of the server in a data folder. Both are empty if there is
// none, and the name is if the server is free to take its host's.
func Stored(dir *datadir.Dir) (node string, ca []byte, _ error) {
	id, err := readIdentity(dir)
	switch {
	case id == nil:
		return "", nil, err
	case id.Restored:
		return "", id.CA.Cert, nil
	}
	return id.Node, id.CA.Cert, nil
}

func newKeys(network NetworkFunc) (k keys, err error) {
	if k.Network, err = network(nil); err != nil {
		return k, err
	}
	var errs [3]error
	k.CA, errs[0] = pki.NewRoot("wherry-ca")
	k.FrontProxyCA, errs[1] = pki.NewRoot("wherry-front-proxy-ca")
	_, k.TokenKey, errs[2] = pki.NewKey()
	k.EncryptionKeys = []store.EncryptionKey{newEncryptionKey()}
	return k, errors.Join(append(errs[:], k.Network.Validate())...)
}

func (id *identity) save(dir *datadir.Dir) error {
	data, err := json.MarshalIndent(id, "", "  ")
	if err == nil {
		err = atomicfile.Write(dir.Path(datadir.ServerFile), data, 0o600)
	}
	if err != nil {
		return fmt.Errorf("saving the cluster's keys: %w", err)
	}
	return nil
}

// change edits the identity and saves it.
func (c *ControlPlane) change(edit func(*identity)) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	edit(c.identity)
	return c.identity.save(c.opts.Dir)
}

func newName() string { return strings.ToLower(rand.Text()[:10]) }

func newEncryptionKey() store.EncryptionKey {
	key := store.EncryptionKey{Name: newName(), Secret: make([]byte, 32)}
	_, _ = rand.Read(key.Secret) // It cannot fail.
	return key
}
