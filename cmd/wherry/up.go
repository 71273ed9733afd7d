package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/member"
	"wherry.dev/wherry/nodeagent"
)

func upCommand() *cobra.Command {
	return daemon(&cobra.Command{
		Use:   "up",
		Short: "Run the control plane and this host's node agent, in the foreground",
		Long: "Runs a cluster on this host, and adds the context \"wherry\" to your kubeconfig.\n" +
			"Stopping it stops no pod: the next start takes them over again.",
		Example: "  sudo wherry up\n  wherry up --no-agent",
		Args:    cobra.NoArgs,
	}, bindUpFlags, runUp)
}

func runUp(ctx context.Context, c config.Config, _ []string, out io.Writer) error {
	return onHost(ctx, c, func(ctx context.Context, c config.Config, dir *datadir.Dir) error {
		if dir.Has(datadir.NodeFile) && !dir.Has(datadir.ServerFile) {
			return fmt.Errorf("%s was made by wherry join: run that, or choose another --data-dir", dir.Path())
		}
		stored, _, err := controlplane.Stored(dir)
		if err != nil {
			return err
		}
		if c.NodeName, err = nodeName(c, stored); err != nil {
			return err
		}
		return runServer(ctx, c, dir, nil, out)
	})
}

// runServer runs the control plane and the agent. A server that has no cluster yet founds one, or else joins.
func runServer(ctx context.Context, c config.Config, dir *datadir.Dir, join controlplane.JoinFunc, out io.Writer) error {
	began := time.Now()
	apiListener, err := listen(c.BindAddress, c.Port, "--port")
	if err != nil {
		return err
	}
	var agentListener net.Listener
	if !c.NoAgent {
		if agentListener, err = listen(c.NodeIP, c.AgentPort, "--agent-port"); err != nil {
			return err
		}
	}

	plane, err := controlplane.Start(ctx, controlplane.Options{
		Dir: dir, Listener: apiListener, Address: c.NodeIP, Names: certificateNames(c), Network: chooseNetwork(c),
		NodeName: c.NodeName, Agent: !c.NoAgent, Reserved: c.APIAddress, Join: join, PeerPort: c.PeerPort, Etcd: externalEtcd(c), Upkeep: true,
		ClientQPS: c.KubeAPIQPS, ClientBurst: c.KubeAPIBurst, RotateEncryptionKey: c.RotateSecretsKey,
		LoadBalancer: !c.NoLoadBalancer, Ingress: !c.NoIngress,
		AuthenticationConfig: c.AuthenticationConfig, AuditPolicy: c.AuditPolicyFile, AuditLog: cmp.Or(c.AuditLogPath, dir.Path("audit.log")),
	})
	if err != nil {
		return err
	}
	defer plane.Stop()
	if err := member.BecameServer(dir); err != nil {
		return err
	}
	log := klog.FromContext(ctx)
	usage, err := publishKubeconfig(plane, dir, c.APIAddress, log)
	if err != nil {
		return err
	}

	parts, ctx := errgroup.WithContext(ctx)
	nodeReady := make(chan struct{})
	if c.NoAgent {
		close(nodeReady)
	} else {
		credentials, err := plane.NodeCredentials()
		if err != nil {
			return err
		}
		parts.Go(func() error {
			return nodeagent.Run(ctx, credentials.Config, agentOptions(c, dir, plane.Network(), credentials, agentListener, func() { close(nodeReady) }))
		})
	}
	parts.Go(func() error {
		if allClosed(ctx, plane.Working(), nodeReady) {
			fmt.Fprintf(out, "Wherry is ready after %.1f s. Try: %s get nodes\n", time.Since(began).Seconds(), usage)
			if plane.Fragile() {
				fmt.Fprintln(out, controlplane.TwoServers+".")
			}
		}
		return nil
	})
	parts.Go(func() error {
		for {
			select {
			case <-plane.Renewed():
				if _, err := publishKubeconfig(plane, dir, c.APIAddress, log); err != nil {
					log.Error(err, "Cannot renew the administrator's certificate")
				}
			case err := <-plane.Failed():
				return err
			case <-ctx.Done():
				return nil
			}
		}
	})
	return parts.Wait()
}

func certificateNames(c config.Config) []string {
	if cluster.CheckNodeName(c.NodeName) != nil {
		return c.TLSSANs
	}
	return append([]string{c.NodeName}, c.TLSSANs...)
}

func allClosed(ctx context.Context, channels ...<-chan struct{}) bool {
	for _, channel := range channels {
		select {
		case <-channel:
		case <-ctx.Done():
			return false
		}
	}
	return true
}
