package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/internal/member"
	"wherry.dev/wherry/nodeagent"
)

func joinCommand() *cobra.Command {
	return daemon(&cobra.Command{
		Use:   "join URL",
		Short: "Run this host as a node of another's cluster, in the foreground",
		Long: "Joins the cluster whose API is at URL. The token is needed only the first time,\n" +
			"so the same line works after a reboot. Stopping it stops no pod.",
		Example: "  sudo wherry join https://192.0.2.10:6443 --token wherry1...",
		Args:    cobra.ExactArgs(1),
	}, bindJoinFlags, runJoin)
}

// serverURL accepts an address with or without the scheme and the usual port.
func serverURL(text string) (*url.URL, error) {
	server, err := url.Parse("https://" + strings.TrimSuffix(strings.TrimPrefix(text, "https://"), "/"))
	if err != nil || server.Hostname() == "" || server.Path != "" || server.User != nil {
		return nil, fmt.Errorf("%q is not the address of a server, such as https://192.0.2.10:%d", text, defaultPort)
	}
	server.Host = net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), strconv.Itoa(defaultPort)))
	return server, nil
}

func runJoin(ctx context.Context, c config.Config, args []string, out io.Writer) error {
	server, err := serverURL(args[0])
	if err != nil {
		return err
	}
	named := c.NodeName
	dir, err := prepareHost(ctx, &c, datadir.NodeFile)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := listen(c.NodeIP, c.AgentPort, "--agent-port")
	if err != nil {
		return err
	}
	m, err := member.Open(ctx, dir, server, c.NodeName, c.Token)
	if err != nil {
		return err
	}
	// The node keeps its name when the host gets another.
	if c.NodeName = m.NodeName; named != "" && named != m.NodeName {
		return fmt.Errorf("this host joined as %s, which cannot change: leave --node-name out", m.NodeName)
	}
	if err := cmp.Or(hostnet.CheckRange(m.Network.PodCIDR), hostnet.CheckRange(m.Network.ServiceCIDR)); err != nil {
		return fmt.Errorf("this host cannot take the cluster's ranges: %w", err)
	}

	credentials := m.Credentials()
	credentials.Config.QPS, credentials.Config.Burst = c.KubeAPIQPS, c.KubeAPIBurst
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error {
		return nodeagent.Run(ctx, credentials.Config, agentOptions(c, dir, m.Network, credentials, listener, func() {
			fmt.Fprintf(out, "Wherry is ready as the node %s. Firewalls between nodes must let through TCP %s and %d, and UDP %d.\n",
				c.NodeName, server.Port(), c.AgentPort, cluster.OverlayPort)
		}))
	})
	parts.Go(func() error { m.Renew(ctx); return nil })
	parts.Go(func() error { returnIdleMemory(ctx); return nil })
	return parts.Wait()
}
