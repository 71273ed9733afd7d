package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/version"
	"wherry.dev/wherry/nodeagent"
)

// stopLimit bounds a stop that something holds up, such as a webhook that does not answer. Leaving
// without it loses nothing: every part is built to be killed.
const stopLimit = 2500 * time.Millisecond

func upCommand() *cobra.Command {
	var c config.Config
	var file string
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Run the control plane and this host's node agent, in the foreground",
		Long: "Runs a cluster on this host, and adds the context \"wherry\" to your kubeconfig.\n" +
			"Stopping it stops no pod: the next start takes them over again.",
		Example: "  sudo wherry up\n  wherry up --no-agent",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if file != "" {
				if c, err = withFile(file, cmd.Flags()); err != nil {
					return err
				}
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			// A second signal ends the process at once.
			context.AfterFunc(ctx, stop)
			ctx = withLogging(ctx, cmd.ErrOrStderr(), c.Verbosity)
			context.AfterFunc(ctx, func() { time.AfterFunc(stopLimit, func() { os.Exit(0) }) })
			if err := up(ctx, c, cmd.OutOrStdout()); ctx.Err() == nil {
				return err
			}
			return nil
		},
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&file, "config", "", "YAML `file` that sets any of these flags, by their names in camel case")
	bindFlags(cmd.Flags(), &c)
	return cmd
}

func up(ctx context.Context, c config.Config, out io.Writer) error {
	began := time.Now()
	if !c.NoAgent {
		if err := nodeagent.Check(ctx); err != nil {
			return err
		}
	}
	if err := complete(&c); err != nil {
		return err
	}
	dir, err := datadir.Open(c.DataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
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
		ClientQPS: c.KubeAPIQPS, ClientBurst: c.KubeAPIBurst, RotateEncryptionKey: c.RotateSecretsKey,
		AuthenticationConfig: c.AuthenticationConfig, AuditPolicy: c.AuditPolicyFile, AuditLog: cmp.Or(c.AuditLogPath, dir.Path("audit.log")),
	})
	if err != nil {
		return err
	}
	defer plane.Stop()
	usage, err := publishKubeconfig(plane, dir, klog.FromContext(ctx))
	if err != nil {
		return err
	}

	parts, ctx := errgroup.WithContext(ctx)
	nodeReady := make(chan struct{})
	if c.NoAgent {
		close(nodeReady)
	} else {
		credentials, err := plane.NodeCredentials(c.NodeName, c.NodeIP)
		if err != nil {
			return err
		}
		parts.Go(func() error {
			return nodeagent.Run(ctx, credentials.Config, nodeagent.Options{
				NodeName: c.NodeName, NodeIP: c.NodeIP, Labels: c.NodeLabels, Policy: agentPolicy(c), Version: version.Info().GitVersion,
				DataDir: dir.Path("agent"), Network: plane.Network(), OnReady: func() { close(nodeReady) },
				Listener: agentListener, GetCertificate: credentials.GetCertificate, ClientCAs: credentials.ClientCAs,
			})
		})
	}
	parts.Go(func() error {
		if allClosed(ctx, plane.Working(), nodeReady) {
			fmt.Fprintf(out, "Wherry is ready after %.1f s. Try: %s get nodes\n", time.Since(began).Seconds(), usage)
		}
		returnIdleMemory(ctx)
		return nil
	})
	parts.Go(func() error {
		select {
		case err := <-plane.Failed():
			return err
		case <-ctx.Done():
			return nil
		}
	})
	return parts.Wait()
}

func certificateNames(c config.Config) []string {
	if len(validation.IsDNS1123Subdomain(c.NodeName)) > 0 {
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
