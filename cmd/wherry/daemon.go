package main

import (
	"context"
	"io"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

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
	return []*cobra.Command{upCommand(), tokenCommand(), joinCommand()}
}

// daemon completes a command that runs until a signal, and takes its settings from flags and a file.
func daemon(cmd *cobra.Command, bind bindFunc, run func(ctx context.Context, c config.Config, args []string, out io.Writer) error) *cobra.Command {
	var c config.Config
	var file string
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVar(&file, "config", "", "YAML `file` that sets any of these flags, by their names in camel case")
	bind(cmd.Flags(), &c)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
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
		if err := run(withLogging(ctx, cmd.ErrOrStderr(), format, c.Verbosity), c, args, cmd.OutOrStdout()); ctx.Err() == nil {
			return err
		}
		return nil
	}
	return cmd
}

// prepareHost checks the host and the settings, and only then takes the data folder for a role.
func prepareHost(ctx context.Context, c *config.Config, role string) (*datadir.Dir, error) {
	if !c.NoAgent {
		if err := nodeagent.Check(ctx); err != nil {
			return nil, err
		}
	}
	if err := complete(c); err != nil {
		return nil, err
	}
	dir, err := datadir.Open(c.DataDir)
	if err != nil {
		return nil, err
	}
	return dir, dir.CheckRole(role)
}

func agentOptions(c config.Config, dir *datadir.Dir, network cluster.Network, credentials pki.NodeCredentials, listener net.Listener, ready func()) nodeagent.Options {
	return nodeagent.Options{
		NodeName: c.NodeName, NodeIP: c.NodeIP, Labels: c.NodeLabels, Policy: agentPolicy(c), Version: version.Info().GitVersion,
		DataDir: dir.Path("agent"), Network: network, OnReady: ready,
		Listener: listener, GetCertificate: credentials.GetCertificate, ClientCAs: credentials.ClientCAs(),
	}
}
