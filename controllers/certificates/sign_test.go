package certificates

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	certutil "k8s.io/client-go/util/cert"

	"wherry.dev/wherry/internal/pki"
)

func TestSignersIssueOnlyForTheirPurpose(t *testing.T) {
	root, rootErr := pki.NewRoot("test")
	authority, loadErr := pki.LoadAuthority(root)
	key, _, keyErr := pki.NewKey()
	if err := errors.Join(rootErr, loadErr, keyErr); err != nil {
		t.Fatal(err)
	}
	const client, server = certificatesv1.UsageClientAuth, certificatesv1.UsageServerAuth
	person, node := pkix.Name{CommonName: "someone"}, pkix.Name{CommonName: "system:node:a", Organization: []string{"system:nodes"}}
	for name, tc := range map[string]struct {
		signer  string
		subject pkix.Name
		usages  []certificatesv1.KeyUsage
		refusal string
	}{
		"a person":           {certificatesv1.KubeAPIServerClientSignerName, person, []certificatesv1.KeyUsage{client}, ""},
		"a node's port":      {certificatesv1.KubeletServingSignerName, node, []certificatesv1.KeyUsage{server}, ""},
		"a person as server": {certificatesv1.KubeAPIServerClientSignerName, person, []certificatesv1.KeyUsage{client, server}, "server auth"},
		"an authority":       {certificatesv1.KubeAPIServerClientSignerName, person, []certificatesv1.KeyUsage{client, certificatesv1.UsageCertSign}, "cert sign"},
		"a person as node":   {certificatesv1.KubeAPIServerClientKubeletSignerName, person, []certificatesv1.KeyUsage{client}, "system:node:"},
	} {
		t.Run(name, func(t *testing.T) {
			der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: tc.subject}, key)
			if err != nil {
				t.Fatal(err)
			}
			issued, err := sign(certificatesv1.CertificateSigningRequestSpec{
				Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}), SignerName: tc.signer, Usages: tc.usages, ExpirationSeconds: new(int32(600)),
			}, authority)
			if tc.refusal != "" {
				if err == nil || !strings.Contains(err.Error(), tc.refusal) {
					t.Errorf("got %v, want a refusal that mentions %q", err, tc.refusal)
				}
				return
			}
			certs, parseErr := certutil.ParseCertsPEM(issued)
			if err := errors.Join(err, parseErr); err != nil {
				t.Fatal(err)
			}
			if c := certs[0]; c.IsCA || len(c.ExtKeyUsage) != 1 || c.Subject.CommonName != tc.subject.CommonName || time.Until(c.NotAfter) > 10*time.Minute {
				t.Errorf("issued %+v", c)
			}
		})
	}
}
