package pki

import (
	"crypto/x509"
	"encoding/pem"
	"errors"

	certutil "k8s.io/client-go/util/cert"
)

// ParseRequest reads a PEM certificate request and checks its signature.
func ParseRequest(data []byte) (*x509.CertificateRequest, error) {
	block, _ := pem.Decode(data)
	if block == nil || block.Type != certutil.CertificateRequestBlockType {
		return nil, errors.New("must be a PEM block of type CERTIFICATE REQUEST")
	}
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, err
	}
	return parsed, parsed.CheckSignature()
}
