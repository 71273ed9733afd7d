// Package join is the protocol by which a host becomes a node: the token, and the one request that
// turns it into certificates.
package join

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"regexp"
	"strings"
)

// A Token is what an administrator carries from a server to a new host. With it each side can tell the
// other from a stranger.
type Token struct {
	// ID names the JoinToken object.
	ID     string
	Secret string
	// Pin is the Fingerprint of the cluster's CA certificate.
	Pin string
}

const tokenPrefix = "wherry1"

var tokenFormat = regexp.MustCompile(`^` + tokenPrefix + `\.([a-z2-7]{8})\.([a-z2-7]{26})\.([0-9a-f]{64})$`)

// NewToken makes a token for the cluster with the given CA certificate, in DER.
func NewToken(ca []byte) Token {
	return Token{ID: strings.ToLower(rand.Text()[:8]), Secret: strings.ToLower(rand.Text()[:26]), Pin: Fingerprint(ca)}
}

// ParseToken reads what Text wrote. Its error does not quote the text.
func ParseToken(text string) (Token, error) {
	parts := tokenFormat.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return Token{}, errors.New("that is not a whole join token: make one on the server with wherry token create")
	}
	return Token{ID: parts[1], Secret: parts[2], Pin: parts[3]}, nil
}

// MayBeFor reports whether a text is no token for another cluster than that of a PEM certificate.
func MayBeFor(text string, ca []byte) bool {
	token, err := ParseToken(text)
	block, _ := pem.Decode(ca)
	return err != nil || block == nil || Fingerprint(block.Bytes) == token.Pin
}

// Text is the token as users see it. It is not called String, so that a token is not logged by accident.
func (t Token) Text() string { return strings.Join([]string{tokenPrefix, t.ID, t.Secret, t.Pin}, ".") }

// SecretHash is what the cluster stores. The secret is random, so a plain hash is enough.
func (t Token) SecretHash() string { return Fingerprint([]byte(t.Secret)) }

// Fingerprint is a SHA-256 in hexadecimal.
func Fingerprint(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}
