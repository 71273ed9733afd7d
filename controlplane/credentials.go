package controlplane

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
)

const (
	adminUser = "wherry-admin"
	// adminGroup is bound to cluster-admin. Unlike system:masters, it is subject to fair queueing.
	adminGroup     = "wherry:admins"
	frontProxyUser = "front-proxy-client"
)

// ConfigFor returns a client configuration with a new certificate for a user. It holds no path, so it
// can be saved as a kubeconfig.
func (c *ControlPlane) ConfigFor(name string, groups ...string) (*rest.Config, error) {
	pair, err := c.ca.Issue(pki.Client(name, groups...))
	return &rest.Config{Host: c.url, TLSClientConfig: rest.TLSClientConfig{CAData: c.identity.CA.Cert, CertData: pair.Cert, KeyData: pair.Key}}, err
}

// AdminConfig is ConfigFor the cluster's administrator.
func (c *ControlPlane) AdminConfig() (*rest.Config, error) { return c.ConfigFor(adminUser, adminGroup) }

// Renewed says that the server has replaced its certificates, and that saved ones from ConfigFor are as old.
func (c *ControlPlane) Renewed() <-chan struct{} { return c.certificates.renewed }

// lastingConfig is for a part of this process. Its certificate is renewed.
func (c *ControlPlane) lastingConfig(file, name string, groups ...string) (*rest.Config, error) {
	files, err := c.certificates.issue(file, c.ca, pki.Client(name, groups...))
	return &rest.Config{
		Host:            c.url,
		TLSClientConfig: rest.TLSClientConfig{CAData: c.identity.CA.Cert, CertFile: files.Cert, KeyFile: files.Key},
		ContentConfig:   rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
		QPS:             c.opts.ClientQPS, Burst: c.opts.ClientBurst,
		DisableCompression: true, WarningHandler: rest.NoWarnings{},
	}, err
}

// NodeCredentials issues the certificates of this host's agent. They grant no more than any other node's.
func (c *ControlPlane) NodeCredentials() (pki.NodeCredentials, error) {
	name := c.opts.NodeName
	config, err := c.lastingConfig("node-client", cluster.NodeUserPrefix+name, user.NodesGroup)
	if err != nil {
		return pki.NodeCredentials{}, err
	}
	serving, err := c.certificates.issue("node-serving", c.ca, pki.Server(cluster.NodeUserPrefix+name, cluster.AgentServerName(name), c.opts.Address.String()))
	return pki.NodeCredentials{Config: config, ServingFile: serving.Cert}, err
}
