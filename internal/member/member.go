// Package member keeps a joined host's place in its cluster: its key, whom it trusts, its certificates, and
// the servers that it can turn to.
package member

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

const (
	clientFile  = "node-client.pem"
	servingFile = "node-serving.pem"
)

// A Member is a host that has joined, or has begun to.
type Member struct {
	NodeName string `json:"nodeName"`
	Key      []byte `json:"key"`
	// CA and Network are set once the host has joined.
	CA      []byte          `json:"ca,omitempty"`
	Network cluster.Network `json:"network,omitzero"`
	// Addresses are the API's reserved ones, and Servers those of its servers, as last seen.
	Addresses []string `json:"addresses,omitempty"`
	Servers   []string `json:"servers,omitempty"`

	dir    *datadir.Dir
	server *url.URL
	token  string
	dialer *dialer
	// mu guards the two lists, and the file.
	mu sync.Mutex
}

// Load returns the membership in a data folder, which may be none yet. server and token are the user's.
func Load(dir *datadir.Dir, server *url.URL, nodeName, token string) (*Member, error) {
	m := &Member{dir: dir, server: server, token: token}
	data, err := os.ReadFile(dir.Path(datadir.NodeFile))
	if err == nil {
		err = json.Unmarshal(data, m)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot read %s (%w): delete it and the Node, and join again", dir.Path(datadir.NodeFile), err)
	}
	if m.CA == nil {
		m.NodeName = nodeName
	} else if !join.MayBeFor(token, m.CA) {
		return nil, fmt.Errorf("%s belongs to another cluster than the token: choose another --data-dir", dir.Path())
	}
	m.dialer = newDialer(server.Host, m.candidates, m.isReady)
	return m, nil
}

// Join makes the host a node. The token is used only if it is none yet, so the same command works when that has
// long expired, and also while the servers are down.
func (m *Member) Join(ctx context.Context) error {
	if m.CA != nil {
		return nil
	}
	ca, grant, err := m.enroll(ctx, nil)
	if err != nil {
		return err
	}
	m.CA, m.Network = ca, grant.Network
	return m.keep(grant)
}

// JoinAsServer asks for what a server needs. It can be repeated until BecameServer.
func (m *Member) JoinAsServer(ctx context.Context, self join.Server) (join.Grant, error) {
	_, grant, err := m.enroll(ctx, &self)
	if err == nil && grant.Server == nil {
		err = errors.New("that server is too old to take another: upgrade it first")
	}
	return grant, err
}

// BecameServer removes what only a node needs from a data folder.
func BecameServer(dir *datadir.Dir) (err error) {
	for _, file := range []string{clientFile, servingFile, datadir.NodeFile} {
		err = errors.Join(err, os.RemoveAll(dir.Path(file)))
	}
	return err
}

// enroll presents the user's token at the user's URL.
func (m *Member) enroll(ctx context.Context, server *join.Server) (ca []byte, grant join.Grant, err error) {
	token, err := join.ParseToken(m.token)
	if err != nil {
		return nil, grant, err
	}
	if ca, err = join.FetchCA(ctx, m.server, token); err != nil {
		return nil, grant, err
	}
	// The key is saved first: after a crash it is the proof that the Node is this host's.
	if m.Key == nil {
		if _, m.Key, err = pki.NewKey(); err != nil {
			return nil, grant, err
		}
		if err := m.change(func() {}); err != nil {
			return nil, grant, err
		}
	}
	csr, err := pki.NewRequest(m.NodeName, m.Key)
	if err != nil {
		return nil, grant, err
	}
	config := apiConfig(m.server.Host, ca)
	config.BearerToken = token.Text()
	if grant, err = join.Ask(ctx, config, join.Request{NodeName: m.NodeName, CSR: csr, Server: server}); apierrors.IsUnauthorized(err) {
		return nil, grant, errors.New("the token has expired or was revoked: make another on a server with wherry token create")
	} else if err != nil {
		return nil, grant, fmt.Errorf("joining: %w", err)
	}
	return ca, grant, nil
}

// apiConfig checks the name that every server has, so that no certificate needs to cover the address.
func apiConfig(address string, ca []byte) *rest.Config {
	return &rest.Config{Host: "https://" + address, CAData: ca, ServerName: cluster.APIService}
}

// change edits the membership and saves it.
func (m *Member) change(edit func()) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(m.dir.Path(datadir.NodeFile), data, 0o600)
}

// anyServer is the configuration of a client without credentials that follows the dialer.
func (m *Member) anyServer() *rest.Config {
	config := apiConfig(m.server.Host, m.CA)
	config.Dial, config.WrapTransport = m.dialer.DialContext, m.dialer.observe
	return config
}

// Credentials are those of the host's agent.
func (m *Member) Credentials() pki.NodeCredentials {
	config := m.anyServer()
	config.CertFile, config.KeyFile = m.dir.Path(clientFile), m.dir.Path(clientFile)
	config.ContentType = runtime.ContentTypeProtobuf
	return pki.NodeCredentials{Config: config, ServingFile: m.dir.Path(servingFile)}
}

// Run keeps the certificates valid and the agent on a server that works, until ctx ends.
func (m *Member) Run(ctx context.Context) error {
	var parts sync.WaitGroup
	defer parts.Wait()
	parts.Go(func() { m.dialer.run(ctx) })
	parts.Go(func() { m.keepValid(ctx) })
	return m.learnServers(ctx)
}
