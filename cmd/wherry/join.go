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
	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/member"
	"wherry.dev/wherry/nodeagent"
)

func joinCommand() *cobra.Command {
	return daemon(&cobra.Command{
		Use:   "join URL",
		Short: "Run this host as a node or further server of another's cluster, in the foreground",
		Long: "Joins the cluster whose API is at URL. The token is needed only the first time,\n" +
			"so the same line works after a reboot. Stopping it stops no pod.",
		Example: "  sudo wherry join https://192.0.2.10:6443 --token wherry1...\n  sudo wherry join https://192.0.2.10:6443 --token wherry1... --control-plane",
		Args:    cobra.ExactArgs(1),
	}, bindJoinFlags, runJoin)
}

// serverURL accepts an address with or without the scheme and the usual port.
func serverURL(text string, port uint16) (*url.URL, error) {
	server, err := url.Parse("https://" + strings.TrimSuffix(strings.TrimPrefix(text, "https://"), "/"))
	if err != nil || server.Hostname() == "" || server.Path != "" || server.User != nil {
		return nil, fmt.Errorf("%q is not the address of a server, such as https://192.0.2.10:%d", text, defaultPort)
	}
	server.Host = net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), strconv.Itoa(int(port))))
	return server, nil
}

func runJoin(ctx context.Context, c config.Config, args []string, out io.Writer) error {
	server, err := serverURL(args[0], defaultPort)
	if err != nil {
		return err
	}
	if flag := serverFlagIn(c); flag != "" && !c.ControlPlane {
		return fmt.Errorf("--%s is for servers: leave it out, or add --control-plane", flag)
	}
	return onHost(ctx, c, func(ctx context.Context, c config.Config, dir *datadir.Dir) error {
		if !c.ControlPlane {
			if err := controlplane.AbandonJoin(dir); err != nil {
				return err
			}
		}
		stored, ca, err := controlplane.Stored(dir)
		switch {
		case err != nil:
			return err
		case ca != nil && !c.ControlPlane:
			return fmt.Errorf("%s is a server's: run wherry up, or choose another --data-dir", dir.Path())
		case !join.MayBeFor(c.Token, ca):
			return fmt.Errorf("%s belongs to another cluster than the token: choose another --data-dir", dir.Path())
		}
		name, err := nodeName(c, stored)
		if err != nil {
			return err
		}
		m, err := member.Load(dir, server, name, c.Token)
		if err != nil {
			return err
		}
		if c.NodeName != "" && c.NodeName != m.NodeName {
			return fmt.Errorf("this host joined as %s, which cannot change: leave --node-name out", m.NodeName)
		}
		if c.NodeName = m.NodeName; !c.ControlPlane {
			return runNode(ctx, c, dir, m, server, out)
		}
		return runServer(ctx, c, dir, func(ctx context.Context, self join.Server) (*join.ServerGrant, error) {
			// Finding the port taken after the others have made room would leave them to clean up.
			if self.Peer.IsValid() {
				trial, err := listen(self.Peer.Addr(), self.Peer.Port(), "--peer-port")
				if err != nil {
					return nil, err
				}
				_ = trial.Close()
			}
			grant, err := m.JoinAsServer(ctx, self)
			if err != nil || c.NoAgent {
				return grant.Server, err
			}
			return grant.Server, checkRanges(grant.Network)
		}, out)
	})
}

func checkRanges(network cluster.Network) error {
	if err := cmp.Or(hostnet.CheckRange(network.PodCIDR), hostnet.CheckRange(network.ServiceCIDR)); err != nil {
		return fmt.Errorf("this host cannot take the cluster's ranges: %w", err)
	}
	return nil
}

func runNode(ctx context.Context, c config.Config, dir *datadir.Dir, m *member.Member, server *url.URL, out io.Writer) error {
	listener, err := listen(c.NodeIP, c.AgentPort, "--agent-port")
	if err != nil {
		return err
	}
	if err := m.Join(ctx); err != nil {
		return err
	}
	if err := checkRanges(m.Network); err != nil {
		return err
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
	parts.Go(func() error { return m.Run(ctx) })
	return parts.Wait()
}
