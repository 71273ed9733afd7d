package join

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"time"

	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"wherry.dev/wherry/internal/cluster"
)

// Path takes a Request, from a host with a token or from a node with its Proof.
const Path = "/wherry/v1/join"

// timeout leaves a server time to add a member to the store.
const timeout = 40 * time.Second

const dialTimeout = 10 * time.Second

// A Request asks for a node's certificates.
type Request struct {
	NodeName string `json:"nodeName"`
	// CSR proves that the host has its key. Nothing but the key is taken from it.
	CSR []byte `json:"csr"`
	// Server is set by a host that would be a server too.
	Server *Server `json:"server,omitempty"`
}

// A Server is a host that asks to become one.
type Server struct {
	ID  string         `json:"id"`
	API netip.AddrPort `json:"api"`
	// Peer is where its member of the embedded store will listen, and not valid if it uses an external one.
	Peer    netip.AddrPort `json:"peer"`
	NoAgent bool           `json:"noAgent,omitempty"`
}

// A ServerGrant is what a server needs beyond a Grant.
type ServerGrant struct {
	// Keys are the cluster's, as the control plane encodes them.
	Keys json.RawMessage `json:"keys"`
	// Members are the URLs of the others in the embedded store.
	Members []string `json:"members,omitempty"`
}

// A Grant is what a node needs in order to run.
type Grant struct {
	ClientCert  []byte          `json:"clientCert"`
	ServingCert []byte          `json:"servingCert"`
	Network     cluster.Network `json:"network"`
	// Addresses are further hosts and ports of the API.
	Addresses []string     `json:"addresses,omitempty"`
	Server    *ServerGrant `json:"server,omitempty"`
}

// FetchCA returns, in PEM, the CA that a server presents and a token pins. It sends nothing to the
// server, which has yet to prove that it has a certificate from that CA.
func FetchCA(ctx context.Context, server *url.URL, token Token) ([]byte, error) {
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: dialTimeout}, Config: &tls.Config{InsecureSkipVerify: true}}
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

// Ask sends a Request. config has a token or a Proof as its bearer token.
func Ask(ctx context.Context, config *rest.Config, request Request) (Grant, error) {
	body, err := json.Marshal(request)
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
