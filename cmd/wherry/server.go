package main

import (
	"fmt"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"wherry.dev/wherry/controlplane"
)

func serverCommand() *cobra.Command {
	var control controlplane.Control
	cmd := &cobra.Command{Use: "server", Short: "See and remove the cluster's servers, on one of them"}
	cmd.PersistentFlags().StringVar(&control.Dir, "data-dir", defaultDataDir(), "the server's data folder")
	cmd.AddCommand(&cobra.Command{
		Use:     "list",
		Short:   "Show which servers are up, and which one leads",
		Example: "  sudo wherry server list",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			list, err := control.Servers(cmd.Context())
			if err != nil {
				return err
			}
			return printServers(cmd, list)
		},
	}, &cobra.Command{
		Use:     "remove NAME",
		Short:   "Put another server out of the cluster, dead or alive",
		Long:    "Wherry stops on that host, if it runs. Drain its node first, and delete it afterwards.",
		Example: "  kubectl drain host-3 --ignore-daemonsets\n  sudo wherry server remove host-3\n  kubectl delete node host-3",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			list, err := control.Remove(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			return printServers(cmd, list)
		},
	})
	return cmd
}

func printServers(cmd *cobra.Command, list controlplane.ServerList) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "NAME\tADDRESS\tSTATE")
	for _, server := range list.Servers {
		state := "down"
		if server.Leads {
			state = "leader"
		} else if server.Up {
			state = "up"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", server.Name, server.API, state)
	}
	err := table.Flush()
	if list.Isolated {
		fmt.Fprintln(cmd.ErrOrStderr(), "This server is out of touch with most of the others, so this is only what it last knew.")
	} else if list.Fragile {
		fmt.Fprintln(cmd.ErrOrStderr(), controlplane.TwoServers+".")
	}
	return err
}
