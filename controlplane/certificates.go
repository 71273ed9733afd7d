package controlplane

import (
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/pki"
	"wherry.dev/wherry/internal/wake"
)

const certificatesFolder = "certificates"

// renewalCheck is short so that a clock which jumps, or a host which slept, is noticed.
const renewalCheck = time.Minute

// certificates issues the certificates of this host's parts, at each start and again as they age. Each
// goes in one file with its key, so the two cannot be read out of step. Their users reload the files.
type certificates struct {
	dir   string
	clock clock.WithTicker
	// renewed is raised after each renewal.
	renewed wake.Signal

	mu     sync.Mutex
	leaves []leaf
}

func newCertificates(dir string) *certificates {
	return &certificates{dir: dir, clock: clock.RealClock{}, renewed: wake.New()}
}

type leaf struct {
	path      string
	authority pki.Authority
	template  x509.Certificate
}

func (c *certificates) issue(name string, authority pki.Authority, template x509.Certificate) (apiserver.CertFiles, error) {
	l := leaf{path: filepath.Join(c.dir, name+".pem"), authority: authority, template: template}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leaves = append(c.leaves, l)
	return apiserver.CertFiles{Cert: l.path, Key: l.path}, l.write()
}

func (l leaf) write() error {
	pair, err := l.authority.Issue(l.template)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(l.path), 0o700)
	}
	if err == nil {
		// With the authority in the chain, a joining host can check it against the pin in its token.
		err = atomicfile.Write(l.path, slices.Concat(pair.Cert, l.authority.Cert(), pair.Key), 0o600)
	}
	if err != nil {
		return fmt.Errorf("issuing %s: %w", l.path, err)
	}
	return nil
}

// run renews the certificates until ctx ends.
func (c *certificates) run(ctx context.Context) {
	// Round(0) compares by the wall clock, which is what certificates go by.
	expiry := c.clock.Now().Round(0).Add(pki.Lifetime)
	ticker := c.clock.NewTicker(renewalCheck)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-ticker.C():
			if !pki.IsDue(expiry, now) {
				continue
			}
			if err := c.renew(); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot renew the certificates")
				continue
			}
			expiry = now.Round(0).Add(pki.Lifetime)
			c.renewed.Raise()
		}
	}
}

func (c *certificates) renew() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.leaves {
		if err := l.write(); err != nil {
			return err
		}
	}
	return nil
}
