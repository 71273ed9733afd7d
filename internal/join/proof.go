package join

import (
	"crypto/x509"
	"encoding/base64"
	"strings"

	"wherry.dev/wherry/internal/pki"
)

const proofPrefix = "wherry-key."

// Proof turns a node's certificate request into the bearer token with which it renews its certificates, however
// long ago they expired. Replaying it gains nothing: the answer is certificates for a key that only the node has.
func Proof(csr []byte) string { return proofPrefix + base64.RawURLEncoding.EncodeToString(csr) }

// ParseProof returns the request in a Proof, if that is well signed. Its subject is the node's name.
func ParseProof(text string) (*x509.CertificateRequest, bool) {
	encoded, ok := strings.CutPrefix(text, proofPrefix)
	csr, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil {
		return nil, false
	}
	request, err := pki.ParseRequest(csr)
	return request, err == nil
}
