package main

import (
	"path/filepath"

	"github.com/spf13/cobra"

	"wherry.dev/wherry/cmd/wherry/doctor"
)

func doctorCommand() *cobra.Command {
	var format outputFormat
	cmd := &cobra.Command{
		Use:   "doctor [URL]",
		Short: "Check this host, and its paths to the others",
		Long: "Checks Docker, the kernel, ports, address ranges, the firewall, the clock, the disk and the paths to other nodes,\n" +
			"and gives a remedy for each finding. With a server's URL it checks a host that is to join. It changes nothing,\n" +
			"and exits with status 1 if there is a problem.",
		Example: "  sudo wherry doctor\n  sudo wherry doctor https://192.0.2.10:6443",
		Args:    cobra.MaximumNArgs(1),
	}
	format.bind(cmd.Flags())
	settings := bindSettings(cmd.Flags(), "data-dir", "port", "agent-port", "peer-port", "node-ip", "pod-cidr", "service-cidr", "no-ingress", "no-agent")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := settings()
		if err != nil {
			return err
		}
		opts := doctor.Options{Config: c, AdminKubeconfig: filepath.Join(c.DataDir, adminKubeconfig)}
		if len(args) > 0 {
			server, err := serverURL(args[0], defaultPort)
			if err != nil {
				return err
			}
			opts.Server = server.Host
		}
		ctx, stop := clientContext(cmd.Context())
		defer stop()
		report := doctor.Run(ctx, opts)
		if err := format.print(cmd.OutOrStdout(), report); err != nil || report.Healthy() {
			return err
		}
		return errReported
	}
	return cmd
}
