// Package pki makes the cluster's keys and certificates. All keys are ECDSA P-256, which take
// microseconds to generate.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const (
	// Lifetime is how long a certificate lasts unless its request says otherwise.
	Lifetime = 365 * 24 * time.Hour

	// RenewAfter is the age at which a certificate that is in use is replaced.
	RenewAfter = Lifetime / 4

	// clockSkew is how far a peer's clock may be behind without it refusing a new certificate.
	clockSkew = 5 * time.Minute
)

// always is when Wherry's own certificates begin, so that a host whose clock is behind accepts them.
var always = time.Unix(0, 0)

// IsDue reports whether a certificate that was issued for the usual Lifetime should be replaced. So is one from
// the future, since it would outlast that.
func IsDue(notAfter, now time.Time) bool {
	left := notAfter.Sub(now)
	return left < Lifetime-RenewAfter || left > Lifetime+RenewAfter
}

// A KeyPair is a certificate with its private key, both in PEM.
type KeyPair struct {
	Cert []byte `json:"cert"`
	Key  []byte `json:"key"`
}

// An Authority signs certificates.
type Authority struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// NewKey returns a private key, and its PEM.
func NewKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	encoded, err := keyutil.MarshalPrivateKeyToPEM(key)
	return key, encoded, err
}

// NewRoot makes the key pair of an authority. It is valid at any time: replacing a cluster's root is
// an outage, and a host may have created it with a wrong clock.
func NewRoot(name string) (KeyPair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return KeyPair{}, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: always, NotAfter: time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature, IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := Authority{cert: template, key: key}.create(template, key.Public())
	return KeyPair{Cert: cert, Key: keyPEM}, err
}

// LoadAuthority prepares a root for signing.
func LoadAuthority(root KeyPair) (Authority, error) {
	pair, err := tls.X509KeyPair(root.Cert, root.Key)
	if err != nil {
		return Authority{}, fmt.Errorf("loading a certificate authority: %w", err)
	}
	return Authority{cert: pair.Leaf, key: pair.PrivateKey.(crypto.Signer)}, nil
}

// Cert is the authority's own certificate, in PEM.
func (a Authority) Cert() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: certutil.CertificateBlockType, Bytes: a.cert.Raw})
}

// Sign returns a PEM certificate for a public key, with the names and usages of template.
func (a Authority) Sign(template x509.Certificate, public crypto.PublicKey, lifetime time.Duration) ([]byte, error) {
	now := time.Now()
	if template.NotAfter = now.Add(lifetime); template.NotBefore.IsZero() {
		template.NotBefore = now.Add(-clockSkew)
	}
	template.KeyUsage |= x509.KeyUsageDigitalSignature
	template.IsCA, template.BasicConstraintsValid = false, true
	return a.create(&template, public)
}

// Issue is Sign for a new key.
func (a Authority) Issue(template x509.Certificate) (KeyPair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return KeyPair{}, err
	}
	cert, err := a.Sign(template, key.Public(), Lifetime)
	return KeyPair{Cert: cert, Key: keyPEM}, err
}

func (a Authority) create(template *x509.Certificate, public crypto.PublicKey) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, public, a.key)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate for %q: %w", template.Subject.CommonName, err)
	}
	return certutil.EncodeCertificates(&x509.Certificate{Raw: der})
}

// Client is the template of a certificate that identifies a user.
func Client(user string, groups ...string) x509.Certificate {
	return x509.Certificate{
		Subject: pkix.Name{CommonName: user, Organization: groups}, NotBefore: always, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
}

// Server is the template of a certificate for the given DNS names and addresses.
func Server(name string, hosts ...string) x509.Certificate {
	template := x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: always, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return template
}
