package main

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
	"wherry.dev/wherry/internal/version"
	"wherry.dev/wherry/nodeagent"
)

// stopLimit bounds a stop that something holds up, such as a webhook that does not answer. Leaving
// without it loses nothing: every part is built to be killed.
const stopLimit = 2500 * time.Millisecond

// clusterCommands are those that make a cluster and look after it.
func clusterCommands() []*cobra.Command {
	return []*cobra.Command{upCommand(), tokenCommand(), joinCommand(), serverCommand(), backupCommand()}
}

// daemon completes a command that runs until a signal, and takes its settings from flags and a file.
func daemon(cmd *cobra.Command, bind bindFunc, run func(ctx context.Context, c config.Config, args []string, out io.Writer) error) *cobra.Command {
	var c config.Config
	var file string
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&file, "config", "", "YAML `file` that sets any of these flags, by their names in camel case")
	bind(cmd.Flags(), &c)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		stopHeapProfile()
		refuseHugePages()
		if file != "" {
			if c, err = withFile(file, bind, cmd.Flags()); err != nil {
				return err
			}
		}
		format, err := chooseLogFormat(c.LogFormat, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
		context.AfterFunc(ctx, func() {
			// A second signal ends the process at once.
			stop()
			time.AfterFunc(stopLimit, func() { os.Exit(0) })
		})
		ctx = withLogging(ctx, cmd.ErrOrStderr(), format, c.Verbosity)
		switch err := run(ctx, c, args, cmd.OutOrStdout()); {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, errRestart):
			klog.FromContext(ctx).Info("The host has changed", "reason", err)
			return restart()
		default:
			return err
		}
	}
	return cmd
}

// onHost checks the host and the settings, and only then takes the data folder. It runs a role until that ends, or
// the host changes under it. The role chooses the node's name.
func onHost(ctx context.Context, c config.Config, role func(context.Context, config.Config, *datadir.Dir) error) error {
	if !c.NoAgent {
		if err := nodeagent.Check(ctx); err != nil {
			return err
		}
	}
	fixed := c.NodeIP.IsValid() || (c.BindAddress.IsValid() && !c.BindAddress.IsUnspecified())
	if err := complete(ctx, &c); err != nil {
		return err
	}
	dir, err := datadir.Open(c.DataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := awaitClock(ctx, clock.RealClock{}); err != nil {
		return err
	}
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { return role(ctx, c, dir) })
	parts.Go(func() error { return followClock(ctx, clock.RealClock{}) })
	if !fixed {
		parts.Go(func() error { return followAddress(ctx, c.NodeIP) })
	}
	parts.Go(func() error { paceCollector(ctx); return nil })
	parts.Go(func() error { restWhenIdle(ctx); return nil })
	return parts.Wait()
}

func agentOptions(c config.Config, dir *datadir.Dir, network cluster.Network, credentials pki.NodeCredentials, listener net.Listener, ready func()) nodeagent.Options {
	return nodeagent.Options{
		NodeName: c.NodeName, NodeIP: c.NodeIP, Labels: c.NodeLabels, Policy: agentPolicy(c), Version: version.Info().GitVersion,
		DataDir: dir.Path(datadir.AgentFolder), Network: network, OnReady: ready,
		Listener: listener, GetCertificate: credentials.GetCertificate, ClientCAs: credentials.ClientCAs(),
	}
}
