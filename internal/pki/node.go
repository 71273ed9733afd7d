package pki

import (
	"crypto/tls"
	"crypto/x509"

	"k8s.io/client-go/rest"
)

// NodeCredentials are what an agent needs in order to call the server and be called by it.
type NodeCredentials struct {
	Config *rest.Config
	// ServingFile holds the certificate and key of the agent's port.
	ServingFile string
}

// GetCertificate reads the file each time, so that a renewal takes effect.
func (c NodeCredentials) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(c.ServingFile, c.ServingFile)
	return &pair, err
}

// ClientCAs sign the certificates of those who call the agent.
func (c NodeCredentials) ClientCAs() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(c.Config.CAData)
	return pool
}
