// Package member keeps a joined host's place in its cluster: its key, whom it trusts, and its certificates.
package member

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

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

	dir    *datadir.Dir
	server *url.URL
}

// Open returns the membership in a data folder. The token is used only if there is none yet, so the
// same command works when it has long expired, and also while the server is down.
func Open(ctx context.Context, dir *datadir.Dir, server *url.URL, nodeName, tokenText string) (*Member, error) {
	m := &Member{dir: dir, server: server}
	data, err := os.ReadFile(dir.Path(datadir.NodeFile))
	if err == nil {
		err = json.Unmarshal(data, m)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot read %s (%w): delete it and the Node, and join again", dir.Path(datadir.NodeFile), err)
	}
	if m.CA != nil {
		return m, m.checkCluster(tokenText)
	}
	token, err := join.ParseToken(tokenText)
	if err != nil {
		return nil, err
	}
	m.NodeName = nodeName
	return m, m.join(ctx, token)
}

func (m *Member) checkCluster(tokenText string) error {
	token, err := join.ParseToken(tokenText)
	if block, _ := pem.Decode(m.CA); err == nil && block != nil && join.Fingerprint(block.Bytes) != token.Pin {
		return fmt.Errorf("%s belongs to another cluster than the token: choose another --data-dir", m.dir.Path())
	}
	return nil
}

func (m *Member) join(ctx context.Context, token join.Token) error {
	ca, err := join.FetchCA(ctx, m.server, token)
	if err != nil {
		return err
	}
	// The key is saved first: after a crash it is the proof that the Node is this host's.
	if m.Key == nil {
		if _, m.Key, err = pki.NewKey(); err != nil {
			return err
		}
		if err := m.save(); err != nil {
			return err
		}
	}
	config := &rest.Config{Host: m.server.String(), BearerToken: token.Text(), TLSClientConfig: rest.TLSClientConfig{CAData: ca}}
	if m.Network, err = m.obtain(ctx, config); apierrors.IsUnauthorized(err) {
		return errors.New("the token has expired or was revoked: make another on the server with wherry token create")
	} else if err != nil {
		return fmt.Errorf("joining: %w", err)
	}
	m.CA = ca
	return m.save()
}

func (m *Member) obtain(ctx context.Context, config *rest.Config) (cluster.Network, error) {
	grant, err := join.Ask(ctx, config, m.NodeName, m.Key)
	if err != nil {
		return grant.Network, err
	}
	// The client's goes last, since its age says when both are renewed.
	if err := atomicfile.Write(m.dir.Path(servingFile), slices.Concat(grant.ServingCert, m.Key), 0o600); err != nil {
		return grant.Network, err
	}
	return grant.Network, atomicfile.Write(m.dir.Path(clientFile), slices.Concat(grant.ClientCert, m.Key), 0o600)
}

func (m *Member) save() error {
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(m.dir.Path(datadir.NodeFile), data, 0o600)
}

// Credentials are those of the host's agent.
func (m *Member) Credentials() pki.NodeCredentials {
	client := m.dir.Path(clientFile)
	return pki.NodeCredentials{
		Config:      &rest.Config{Host: m.server.String(), TLSClientConfig: rest.TLSClientConfig{CAData: m.CA, CertFile: client, KeyFile: client}},
		ServingFile: m.dir.Path(servingFile),
	}
}

// Renew replaces the certificates as they age, until ctx ends.
func (m *Member) Renew(ctx context.Context) {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		config := m.Credentials().Config
		pair, err := tls.LoadX509KeyPair(config.CertFile, config.KeyFile)
		if err == nil && time.Since(pair.Leaf.NotBefore) > pki.RenewAfter {
			_, err = m.obtain(ctx, config)
		}
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot renew the node's certificates")
		}
	}, time.Hour, 0.5, true)
}
