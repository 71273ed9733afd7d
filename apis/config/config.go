// Package config is the type of Wherry's config file. Each key is a flag of wherry up or join in camel case,
// and a flag that is given wins over the file.
package config

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// maxBytes is far more than any real config file, and keeps a wrong path from being read whole.
const maxBytes = 1 << 20

// Config is all that can be set. See wherry up --help for the meaning of each field.
type Config struct {
	DataDir   string `json:"dataDir"`
	Verbosity int    `json:"verbosity"`
	LogFormat string `json:"logFormat"`

	BindAddress netip.Addr `json:"bindAddress"`
	Port        uint16     `json:"port"`
	TLSSANs     []string   `json:"tlsSan"`
	APIAddress  string     `json:"apiAddress"`

	PeerPort     uint16   `json:"peerPort"`
	EtcdServers  []string `json:"etcdServers"`
	EtcdCAFile   string   `json:"etcdCafile"`
	EtcdCertFile string   `json:"etcdCertfile"`
	EtcdKeyFile  string   `json:"etcdKeyfile"`

	PodCIDR       netip.Prefix `json:"podCidr"`
	ServiceCIDR   netip.Prefix `json:"serviceCidr"`
	ClusterDomain string       `json:"clusterDomain"`

	AuthenticationConfig string `json:"authenticationConfig"`
	AuditPolicyFile      string `json:"auditPolicyFile"`
	AuditLogPath         string `json:"auditLogPath"`
	RotateSecretsKey     bool   `json:"rotateSecretsKey"`

	KubeAPIQPS   float32 `json:"kubeApiQps"`
	KubeAPIBurst int     `json:"kubeApiBurst"`

	NoLoadBalancer bool `json:"noLoadBalancer"`
	NoIngress      bool `json:"noIngress"`

	Token        string `json:"token"`
	ControlPlane bool   `json:"controlPlane"`

	NoAgent              bool              `json:"noAgent"`
	NodeName             string            `json:"nodeName"`
	NodeIP               netip.Addr        `json:"nodeIp"`
	NodeLabels           map[string]string `json:"nodeLabels"`
	AgentPort            uint16            `json:"agentPort"`
	ProxyBindAddress     netip.Addr        `json:"proxyBindAddress"`
	MaxPods              int               `json:"maxPods"`
	Reserve              Resources         `json:"reserve"`
	EvictBelow           Resources         `json:"evictBelow"`
	AllowedUnsafeSysctls []string          `json:"allowedUnsafeSysctls"`
	DockerConfig         string            `json:"dockerConfig"`
}

// Load sets the fields that a YAML file names.
func (c *Config) Load(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("reading the config file: %w", err)
	}
	defer file.Close()
	if err := c.read(file); err != nil {
		return fmt.Errorf("config file %s: %w", path, err)
	}
	return nil
}

func (c *Config) read(r io.Reader) error {
	limited := &io.LimitedReader{R: r, N: maxBytes + 1}
	documents := utilyaml.NewYAMLReader(bufio.NewReader(transform.NewReader(limited, unicode.BOMOverride(transform.Nop))))
	for {
		document, err := documents.Read()
		switch {
		case limited.N == 0:
			return fmt.Errorf("it is larger than %d bytes", maxBytes)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		if document, err = yaml.YAMLToJSONStrict(document); err != nil {
			return err
		}
		unknown, err := json.UnmarshalStrict(document, c)
		if err := errors.Join(append(unknown, err)...); err != nil {
			return err
		}
	}
}
