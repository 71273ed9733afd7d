package certificates

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
)

// A signer issues certificates for one purpose.
type signer struct {
	usage     certificatesv1.KeyUsage
	extended  x509.ExtKeyUsage
	nodesOnly bool
}

var signers = map[string]signer{
	certificatesv1.KubeAPIServerClientSignerName:        {certificatesv1.UsageClientAuth, x509.ExtKeyUsageClientAuth, false},
	certificatesv1.KubeAPIServerClientKubeletSignerName: {certificatesv1.UsageClientAuth, x509.ExtKeyUsageClientAuth, true},
	certificatesv1.KubeletServingSignerName:             {certificatesv1.UsageServerAuth, x509.ExtKeyUsageServerAuth, true},
}

// sign takes only the names from a request. Its extensions, which could make it an authority, are dropped.
func sign(spec certificatesv1.CertificateSigningRequestSpec, authority pki.Authority) ([]byte, error) {
	s := signers[spec.SignerName]
	parsed, err := pki.ParseRequest(spec.Request)
	if err != nil {
		return nil, err
	}
	template := x509.Certificate{
		Subject:  pkix.Name{CommonName: parsed.Subject.CommonName, Organization: parsed.Subject.Organization},
		DNSNames: parsed.DNSNames, IPAddresses: parsed.IPAddresses, ExtKeyUsage: []x509.ExtKeyUsage{s.extended},
	}
	if s.nodesOnly && (!strings.HasPrefix(template.Subject.CommonName, cluster.NodeUserPrefix) || !slices.Equal(template.Subject.Organization, []string{user.NodesGroup})) {
		return nil, errors.New("this signer issues only to system:node:NAME in the group system:nodes")
	}
	if !slices.Contains(spec.Usages, s.usage) {
		return nil, fmt.Errorf("the usages must include %q", s.usage)
	}
	for _, usage := range spec.Usages {
		switch usage {
		case s.usage, certificatesv1.UsageDigitalSignature:
		case certificatesv1.UsageKeyEncipherment:
			template.KeyUsage |= x509.KeyUsageKeyEncipherment
		default:
			return nil, fmt.Errorf("this signer does not issue for the usage %q", usage)
		}
	}
	lifetime := pki.Lifetime
	if seconds := spec.ExpirationSeconds; seconds != nil {
		lifetime = min(lifetime, time.Duration(*seconds)*time.Second)
	}
	return authority.Sign(template, parsed.PublicKey, lifetime)
}
