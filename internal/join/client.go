package join

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/url"
	"time"

	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"wherry.dev/wherry/internal/cluster"
)

// Path takes a Request, from a host with a token or from a node that renews its certificates.
const Path = "/wherry/v1/join"

const timeout = 10 * time.Second

// A Request asks for a node's certificates.
type Request struct {
	NodeName string `json:"nodeName"`
	// CSR proves that the host has its key. Nothing but the key is taken from it.
	CSR []byte `json:"csr"`
}

// A Grant is what a node needs in order to run.
type Grant struct {
	ClientCert  []byte          `json:"clientCert"`
	ServingCert []byte          `json:"servingCert"`
	Network     cluster.Network `json:"network"`
}

// FetchCA returns, in PEM, the CA that a server presents and a token pins. It sends nothing to the
// server, which has yet to prove that it has a certificate from that CA.
func FetchCA(ctx context.Context, server *url.URL, token Token) ([]byte, error) {
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: timeout}, Config: &tls.Config{InsecureSkipVerify: true}}
	conn, err := dialer.DialContext(ctx, "tcp", server.Host)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the server (%w): check its address, and that its firewall lets this host in", err)
	}
	defer conn.Close()
	for _, cert := range conn.(*tls.Conn).ConnectionState().PeerCertificates {
		if Fingerprint(cert.Raw) == token.Pin {
			return certutil.EncodeCertificates(cert)
		}
	}
	return nil, fmt.Errorf("%s is not the cluster that the token was made for", server.Host)
}

// Ask sends the Request for a PEM key. config holds the token, or the node's present certificate.
func Ask(ctx context.Context, config *rest.Config, nodeName string, keyPEM []byte) (Grant, error) {
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return Grant{}, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return Grant{}, err
	}
	body, err := json.Marshal(Request{NodeName: nodeName, CSR: pem.EncodeToMemory(&pem.Block{Type: certutil.CertificateRequestBlockType, Bytes: csr})})
	if err != nil {
		return Grant{}, err
	}
	client, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return Grant{}, err
	}
	result := client.RESTClient().Post().AbsPath(Path).Timeout(timeout).Body(body).Do(ctx)
	if err := result.Error(); err != nil {
		return Grant{}, err
	}
	var grant Grant
	answer, _ := result.Raw()
	return grant, errors.Join(json.Unmarshal(answer, &grant), grant.Network.Validate())
}
