package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/controlplane/backup"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/nodeagent"
)

func backupCommand() *cobra.Command {
	var dataDir string
	var noVolumes bool
	save := &cobra.Command{
		Use:     "save FILE",
		Short:   "Write the running cluster's state, its keys and this host's volumes to one file",
		Long:    "Run it on a server. Whoever can read the file owns the cluster, so it gets mode 0600.",
		Example: "  sudo wherry backup save /mnt/backups/wherry.tar.gz",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if info, err := os.Lstat(args[0]); err == nil && !info.Mode().IsRegular() {
				return fmt.Errorf("%s is not a regular file: name one, which the backup then replaces", args[0])
			}
			if folder := filepath.Dir(args[0]); !exists(folder) {
				return fmt.Errorf("nothing was saved: there is no folder %s", folder)
			}
			// An interrupted save must not leave half a copy of the keys behind.
			ctx, stop := clientContext(cmd.Context())
			defer stop()
			manifest, err := controlplane.Control{Dir: dataDir}.Save(ctx, args[0], !noVolumes)
			if err != nil {
				return fmt.Errorf("nothing was saved: %w", err)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Saved the cluster to %s.\n", args[0])
			describeBackup(cmd.OutOrStdout(), manifest)
			return nil
		},
	}
	save.Flags().BoolVar(&noVolumes, "no-volumes", false, "leave the data of volumes out")
	restore := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make this host the only server of the cluster in a backup",
		Long: "Stop Wherry on this host and on all other servers first, and run wherry up afterwards.\n" +
			"What the data folder held is set aside, and nothing is deleted.",
		Example: "  sudo wherry backup restore /mnt/backups/wherry.tar.gz\n  sudo wherry up",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return runRestore(cmd, dataDir, args[0]) },
	}
	cmd := &cobra.Command{Use: "backup", Short: "Save and restore the cluster"}
	cmd.PersistentFlags().StringVar(&dataDir, "data-dir", defaultDataDir(), "the server's data folder")
	cmd.AddCommand(save, restore)
	return cmd
}

func runRestore(cmd *cobra.Command, dataDir, path string) error {
	archive, err := os.Open(path)
	if err != nil {
		return err
	}
	defer archive.Close()
	dir, err := datadir.Open(dataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	restored, err := controlplane.Restore(cmd.Context(), dir, archive, func() error {
		return nodeagent.RemoveContainers(cmd.Context(), dir.Path(datadir.AgentFolder))
	})
	out := cmd.OutOrStdout()
	for _, folder := range restored.Aside {
		fmt.Fprintf(out, "What was in the way is now in %s.\n", folder)
	}
	if err != nil {
		return fmt.Errorf("cannot restore %s: %w", path, err)
	}
	fmt.Fprintf(out, "Restored the cluster as %s had it at %s.\n", restored.Node, restored.Time.Format(time.RFC3339))
	describeBackup(out, restored.Manifest)
	fmt.Fprintln(out, "Start it with wherry up.")
	return nil
}

func describeBackup(out io.Writer, manifest backup.Manifest) {
	if manifest.Isolated {
		fmt.Fprintln(out, "The server was out of touch with the others, which may have had later changes.")
	}
	included := 0
	for _, volume := range manifest.Volumes {
		switch {
		case volume.Omitted == "":
			included++
		case volume.Claim == "":
			fmt.Fprintf(out, "Not included: volume %s: %s.\n", volume.Name, volume.Omitted)
		default:
			fmt.Fprintf(out, "Not included: volume %s of claim %s: %s.\n", volume.Name, volume.Claim, volume.Omitted)
		}
	}
	if included > 0 {
		fmt.Fprintf(out, "Volumes included: %d. Files that were copied while in use may be inconsistent, a database's above all.\n", included)
	}
}
