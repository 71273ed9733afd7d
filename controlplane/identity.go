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
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

// identity is all that a server cannot make again, apart from the store. It is one file so that it is
// always written whole.
type identity struct {
	ServerID string          `json:"serverID"`
	Network  cluster.Network `json:"network"`

	CA             pki.KeyPair           `json:"ca"`
	FrontProxyCA   pki.KeyPair           `json:"frontProxyCA"`
	TokenKey       []byte                `json:"tokenKey"`
	EncryptionKeys []store.EncryptionKey `json:"encryptionKeys"`

	// HasStore is set once the store exists. From then on, finding none is damage and not a first start.
	HasStore bool `json:"hasStore"`
}

// loadIdentity reads the server's identity, or makes one on the first start.
func loadIdentity(dir *datadir.Dir, network NetworkFunc) (*identity, error) {
	data, err := os.ReadFile(dir.Path(datadir.ServerFile))
	if errors.Is(err, fs.ErrNotExist) && !storeExists(dir) {
		return newIdentity(dir, network)
	}
	id := &identity{}
	if err == nil {
		err = json.Unmarshal(data, id)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the cluster's keys (%w): restore %s from a copy of the data folder", err, dir.Path(datadir.ServerFile))
	}
	_, err = network(&id.Network)
	return id, err
}

func newIdentity(dir *datadir.Dir, network NetworkFunc) (*identity, error) {
	id := &identity{ServerID: newName(), EncryptionKeys: []store.EncryptionKey{newEncryptionKey()}}
	var err error
	if id.Network, err = network(nil); err != nil {
		return nil, err
	}
	if err := id.Network.Validate(); err != nil {
		return nil, err
	}
	if id.CA, err = pki.NewRoot("wherry-ca"); err != nil {
		return nil, err
	}
	if id.FrontProxyCA, err = pki.NewRoot("wherry-front-proxy-ca"); err != nil {
		return nil, err
	}
	if _, id.TokenKey, err = pki.NewKey(); err != nil {
		return nil, err
	}
	return id, id.save(dir)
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

func newName() string { return strings.ToLower(rand.Text()[:10]) }

func newEncryptionKey() store.EncryptionKey {
	key := store.EncryptionKey{Name: newName(), Secret: make([]byte, 32)}
	_, _ = rand.Read(key.Secret) // It cannot fail.
	return key
}
