package etcd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"
)

// externalPrefix keeps Wherry's keys apart from whatever else a user's etcd holds.
const externalPrefix = "/wherry"

const dialTimeout = 5 * time.Second

// External is an etcd that the user runs.
type External struct {
	Servers []string
	// CA, Cert and Key are paths. The last two are read at each connection, so they can be renewed.
	CA, Cert, Key string
}

// Validate says what is wrong with the flags.
func (e External) Validate() error {
	switch {
	case len(e.Servers) == 0 && e.CA+e.Cert+e.Key != "":
		return errors.New("--etcd-cafile, --etcd-certfile and --etcd-keyfile need --etcd-servers")
	case (e.Cert == "") != (e.Key == ""):
		return errors.New("--etcd-certfile and --etcd-keyfile go together")
	}
	for _, server := range e.Servers {
		if !strings.HasPrefix(server, "https://") {
			return fmt.Errorf("--etcd-servers takes https URLs, since whoever reaches etcd owns the cluster, but not %q", server)
		}
	}
	return nil
}

// Dial returns a client once a server has answered.
func (e External) Dial(ctx context.Context) (*clientv3.Client, error) {
	tlsConfig, err := transport.TLSInfo{CertFile: e.Cert, KeyFile: e.Key, TrustedCAFile: e.CA}.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("loading the certificates for etcd: %w", err)
	}
	client, err := clientv3.New(clientv3.Config{
		Endpoints: e.Servers, TLS: tlsConfig, Logger: zap.NewNop(),
		// etcd drops a client that pings more often than every five seconds, and gRPC never does within ten.
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 3 * time.Second,
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if _, err := client.Get(ctx, externalPrefix, clientv3.WithCountOnly()); err != nil {
		_ = client.Close()
		return nil, fmt.Errorf("etcd does not answer at %s (%w): check that it runs, and the --etcd flags", strings.Join(e.Servers, ","), err)
	}
	client.KV = namespace.NewKV(client.KV, externalPrefix)
	client.Watcher = namespace.NewWatcher(client.Watcher, externalPrefix)
	return client, nil
}
