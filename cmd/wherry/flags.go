package main

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent"
)

const defaultPort = 6443

// A bindFunc makes the flags of a command for fields of c, and sets those fields to their defaults.
type bindFunc func(flags *pflag.FlagSet, c *config.Config)

func bindUpFlags(flags *pflag.FlagSet, c *config.Config) {
	bindHostFlags(flags, c)
	bindServerFlags(flags, c)
}

func bindServerFlags(flags *pflag.FlagSet, c *config.Config) {
	flags.TextVar(&c.BindAddress, "bind-address", c.BindAddress, "`address` on which the API listens (default all)")
	flags.Uint16Var(&c.Port, "port", defaultPort, "port on which the API listens")
	flags.StringSliceVar(&c.TLSSANs, "tls-san", nil, "further `names` and addresses by which clients reach the API")
	flags.StringVar(&c.APIAddress, "api-address", "", "`host[:port]` that you have reserved for the API, such as a load balancer's; nodes and your kubeconfig use it")

	flags.Uint16Var(&c.PeerPort, "peer-port", cluster.PeerPort, "port on which other servers reach the embedded store, once there are any")
	flags.StringSliceVar(&c.EtcdServers, "etcd-servers", nil, "https `URLs` of your own etcd, to use in place of the embedded one")
	flags.StringVar(&c.EtcdCAFile, "etcd-cafile", "", "`file` with the authority of its certificates (default the host's)")
	flags.StringVar(&c.EtcdCertFile, "etcd-certfile", "", "`file` with a client certificate for it")
	flags.StringVar(&c.EtcdKeyFile, "etcd-keyfile", "", "`file` with the key of that certificate")

	flags.TextVar(&c.PodCIDR, "pod-cidr", c.PodCIDR, "address `range` of pods in a new cluster (default a /16 that the host does not route)")
	flags.TextVar(&c.ServiceCIDR, "service-cidr", c.ServiceCIDR, "address `range` of Services in a new cluster (default another such /16)")
	flags.StringVar(&c.ClusterDomain, "cluster-domain", "", "DNS `zone` of a new cluster (default "+cluster.DefaultDomain+")")

	flags.StringVar(&c.AuthenticationConfig, "authentication-config", "", "`file` with an AuthenticationConfiguration, to accept OIDC tokens")
	flags.StringVar(&c.AuditPolicyFile, "audit-policy-file", "", "`file` with an audit Policy, which turns the audit log on")
	flags.StringVar(&c.AuditLogPath, "audit-log-path", "", "`file` for the audit log (default audit.log in the data folder)")
	flags.BoolVar(&c.RotateSecretsKey, "rotate-secrets-key", false, "encrypt all Secrets with a new key while starting")

	flags.BoolVar(&c.NoLoadBalancer, "no-load-balancer", false, "leave Services of type LoadBalancer to a controller of your own")
	flags.BoolVar(&c.NoIngress, "no-ingress", false, "do without the built-in ingress and its class")
	flags.BoolVar(&c.NoAgent, "no-agent", false, "run only the control plane, which needs neither root nor Docker")
}

func bindJoinFlags(flags *pflag.FlagSet, c *config.Config) {
	flags.StringVar(&c.Token, "token", "", "`token` from wherry token create; other users cannot see one that is in the config file")
	flags.BoolVar(&c.ControlPlane, "control-plane", false, "be a further server too; the flags from --bind-address on need this")
	bindUpFlags(flags, c)
}

// serverFlagIn returns a flag that only servers heed, if c sets one.
func serverFlagIn(c config.Config) (name string) {
	var bound config.Config
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	bindServerFlags(flags, &bound)
	bound = c
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Value.String() != flag.DefValue {
			name = flag.Name
		}
	})
	return name
}

func bindHostFlags(flags *pflag.FlagSet, c *config.Config) {
	flags.StringVar(&c.DataDir, "data-dir", defaultDataDir(), "folder for all of the cluster's data")
	flags.IntVarP(&c.Verbosity, "verbosity", "v", 0, "0 logs only trouble; each step up to 6 logs more")
	flags.StringVar(&c.LogFormat, "log-format", "auto", "`format` of the log: console, text or json; auto is console on a terminal, and text elsewhere")
	flags.Float32Var(&c.KubeAPIQPS, "kube-api-qps", -1, "requests a second for the controllers, and for the agent; -1 leaves it to the server's fair queueing")
	flags.IntVar(&c.KubeAPIBurst, "kube-api-burst", 100, "requests by which they may briefly exceed --kube-api-qps")
	flags.StringVar(&c.NodeName, "node-name", "", "`name` of this node (default the host name at the first start)")
	flags.TextVar(&c.NodeIP, "node-ip", c.NodeIP, "`address` by which others reach this host (default that of its default route)")
	flags.StringToStringVar(&c.NodeLabels, "node-labels", nil, "`labels` of this node, such as disk=ssd,rack=2")
	flags.Uint16Var(&c.AgentPort, "agent-port", cluster.AgentPort, "port on which the agent serves logs, streams and metrics")
	flags.TextVar(&c.ProxyBindAddress, "proxy-bind-address", c.ProxyBindAddress, "the one `address` of this host that takes node ports, load balancers and ingress (default all)")
	flags.IntVar(&c.MaxPods, "max-pods", nodeagent.DefaultMaxPods, "most pods that this node runs")
	flags.Var(&c.Reserve, "reserve", "`resources` kept for the host's other work, such as cpu=500m,memory=1Gi")
	flags.Var(&c.EvictBelow, "evict-below", "free `resources` below which pods are evicted, such as memory=200Mi,ephemeral-storage=2Gi")
	flags.StringSliceVar(&c.AllowedUnsafeSysctls, "allowed-unsafe-sysctls", nil, "further `sysctls` that pods may set; a name may end in *")
	flags.StringVar(&c.DockerConfig, "docker-config", "", "Docker config.json `file` whose credentials every pod may pull images with")
}

// withFile returns the defaults, overlaid with a config file and then with the flags that were given.
func withFile(path string, bind bindFunc, given *pflag.FlagSet) (config.Config, error) {
	var c config.Config
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	bind(flags, &c)
	err := c.Load(path)
	given.Visit(func(flag *pflag.Flag) {
		value := flag.Value.String()
		if kind := flag.Value.Type(); kind == "stringSlice" || kind == "stringToString" {
			value = strings.TrimSuffix(strings.TrimPrefix(value, "["), "]")
		}
		if flags.Lookup(flag.Name) != nil {
			err = errors.Join(err, flags.Set(flag.Name, value))
		}
	})
	return c, err
}

func defaultDataDir() string {
	if os.Geteuid() == 0 {
		return "/var/lib/wherry"
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_DATA_HOME"), filepath.Join(os.Getenv("HOME"), ".local", "share")), "wherry")
}
