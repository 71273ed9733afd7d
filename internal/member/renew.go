package member

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

// A certificate is looked at every so often, and more often once it has run out.
const renewalCheck, expiredCheck = time.Hour, 2 * time.Second

func (m *Member) keepValid(ctx context.Context) {
	var reported string
	for {
		var expiry time.Time
		if pair, err := tls.LoadX509KeyPair(m.dir.Path(clientFile), m.dir.Path(clientFile)); err == nil {
			expiry = pair.Leaf.NotAfter
		}
		pause, now := renewalCheck, time.Now()
		if pki.IsDue(expiry, now) {
			switch err := m.renew(ctx); {
			case err == nil && now.After(expiry):
				// A connection keeps the certificate that it was made with.
				m.dialer.CloseAll()
			case err != nil && ctx.Err() == nil && err.Error() != reported:
				reported = err.Error()
				klog.FromContext(ctx).Error(err, "Cannot renew the node's certificates; retrying", "expiry", expiry)
				fallthrough
			case err != nil:
				pause = min(max(expiry.Sub(now), expiredCheck), renewalCheck)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait.Jitter(pause, 0.5)):
		}
	}
}

// renew proves the node's key. If its Node no longer records that key, only a valid token lets it in again.
func (m *Member) renew(ctx context.Context) error {
	csr, err := pki.NewRequest(m.NodeName, m.Key)
	if err != nil {
		return err
	}
	config := m.anyServer()
	config.BearerToken = join.Proof(csr)
	grant, err := join.Ask(ctx, config, join.Request{NodeName: m.NodeName, CSR: csr})
	if apierrors.IsUnauthorized(err) {
		if _, grant, err = m.enroll(ctx, nil); err != nil {
			return fmt.Errorf("the Node %s was deleted, so this host needs a new --token: %w", m.NodeName, err)
		}
	}
	if err != nil {
		return err
	}
	return m.keep(grant)
}

func (m *Member) keep(grant join.Grant) error {
	// The client's goes last, since its age says when both are renewed.
	if err := atomicfile.Write(m.dir.Path(servingFile), slices.Concat(grant.ServingCert, m.Key), 0o600); err != nil {
		return err
	}
	if err := atomicfile.Write(m.dir.Path(clientFile), slices.Concat(grant.ClientCert, m.Key), 0o600); err != nil {
		return err
	}
	return m.change(func() { m.Addresses = grant.Addresses })
}
