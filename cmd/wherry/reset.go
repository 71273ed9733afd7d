package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/cmd/wherry/terminal"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/nodeagent"
)

const formatFile = "format"

func resetCommand() *cobra.Command {
	var yes, volumes bool
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Remove all that Wherry made on this host",
		Long: "Removes the pods' containers, the images that Wherry pulled, its links, routes, rules and mounts, the context in\n" +
			"your kubeconfig, and the data folder's contents, with the cluster's store and snapshots. Stop Wherry first.",
		Example: "  sudo wherry reset\n  sudo wherry reset --yes --volumes",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&volumes, "volumes", false, "remove the data of volumes too")
	settings := bindSettings(cmd.Flags(), "data-dir")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		c, err := settings()
		if err != nil {
			return err
		}
		ctx, stop := clientContext(cmd.Context())
		defer stop()
		return reset(ctx, c.DataDir, volumes, cmd.OutOrStdout(), func() error {
			if yes {
				return nil
			}
			if sure, err := terminal.Confirm(ctx, cmd.InOrStdin(), cmd.OutOrStdout(), "This cannot be undone. Go on?"); err != nil || !sure {
				return errors.New("nothing was removed: answer yes, or add --yes")
			}
			return nil
		})
	}
	return cmd
}

// bindSettings gives a command --config and some flags of wherry up. It returns a function that reads them.
func bindSettings(flags *pflag.FlagSet, names ...string) func() (config.Config, error) {
	var c config.Config
	all := pflag.NewFlagSet("", pflag.ContinueOnError)
	bindUpFlags(all, &c)
	file := flags.String("config", "", "the config `file` that Wherry runs with")
	for _, name := range names {
		flags.AddFlag(all.Lookup(name))
	}
	return func() (config.Config, error) {
		if *file == "" {
			return c, nil
		}
		return withFile(*file, bindUpFlags, flags)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func reset(ctx context.Context, path string, volumes bool, out io.Writer, confirm func() error) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	// Opening locks the folder, and refuses one that is not Wherry's. It would also make one of an empty folder.
	entries, err := os.ReadDir(path)
	used := slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() != "lost+found" })
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: run this as the user, and with the --data-dir, of wherry up", err)
	} else if used {
		dir, err := datadir.Open(path)
		if err != nil {
			return err
		}
		defer dir.Close()
	}
	// A control plane alone has made nothing on the host, where another Wherry may be at work.
	var remains *nodeagent.Remains
	if exists(filepath.Join(path, datadir.AgentFolder)) || !used && os.Geteuid() == 0 {
		if remains, err = nodeagent.FindRemains(ctx, filepath.Join(path, datadir.AgentFolder)); err != nil {
			return err
		}
		defer remains.Close()
	} else if !used {
		return fmt.Errorf("there is nothing in %s: use sudo, or give the --data-dir of wherry up", path)
	}
	stored, _ := os.ReadDir(filepath.Join(path, datadir.VolumesFolder))
	keepVolumes := !volumes && len(stored) > 0

	fmt.Fprintln(out, "To be removed from this host:")
	if remains != nil {
		fmt.Fprintf(out, "  %d containers of pods, the images that Wherry pulled, and its links, routes, rules and mounts\n", len(remains.Containers))
	}
	if used {
		fmt.Fprintf(out, "  the keys, store and snapshots in %s, and this cluster's context in your kubeconfig\n", path)
	}
	if volumes && len(stored) > 0 {
		fmt.Fprintf(out, "  THE DATA OF ALL VOLUMES, in %s\n", filepath.Join(path, datadir.VolumesFolder))
	}
	if err := confirm(); err != nil {
		return err
	}

	var left []string
	if remains != nil {
		if left, err = remains.Remove(ctx); err != nil {
			return err
		}
	}
	if used {
		left = append(left, removeContexts(filepath.Join(path, adminKubeconfig))...)
		if err := clearDataDir(path, keepVolumes); err != nil {
			return err
		}
	}
	if keepVolumes {
		left = append(left, "The data of volumes stays in "+filepath.Join(path, datadir.VolumesFolder)+". --volumes removes it.")
	}
	_, err = fmt.Fprintln(out, strings.Join(append([]string{"Done."}, left...), " "))
	return err
}

// clearDataDir removes the format last, so that a reset which is cut short can be run again. With kept volumes it
// stays, so that a new cluster can take the folder.
func clearDataDir(path string, keepVolumes bool) error {
	agent, volumes := filepath.Join(path, datadir.AgentFolder), filepath.Join(path, datadir.VolumesFolder)
	if err := errors.Join(empty(agent, filepath.Base(volumes)), empty(path, datadir.AgentFolder, formatFile)); err != nil || keepVolumes {
		return err
	}
	// Either may be a link to another disk, which RemoveAll would not follow.
	if err := cmp.Or(empty(volumes), empty(agent), empty(path, formatFile)); err != nil {
		return err
	}
	if rest, _ := os.ReadDir(path); slices.ContainsFunc(rest, func(e fs.DirEntry) bool { return e.Name() != formatFile && e.Name() != "lost+found" }) {
		return nil // A mount point is left, and without the format it would pass for a stranger's.
	}
	err := os.Remove(filepath.Join(path, formatFile))
	if path == defaultDataDir() {
		_ = syscall.Rmdir(path) // It stays if it is a mount point or a link.
	}
	return err
}

// empty removes what is in a folder, apart from some names. A mount point is emptied, and stays.
func empty(dir string, keep ...string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "lost+found" && !slices.Contains(keep, name) {
			if failure := os.RemoveAll(filepath.Join(dir, name)); !errors.Is(failure, syscall.EBUSY) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}

// removeContexts takes the cluster of an administrator's kubeconfig out of the invoking user's, and out of root's,
// where a service writes it. It returns what to tell the user of those that it could not change.
func removeContexts(adminPath string) (left []string) {
	admin, err := clientcmd.LoadFromFile(adminPath)
	if err != nil || admin.Clusters[contextName] == nil {
		return nil // Only a server has one.
	}
	var paths []string
	if own, err := invokersKubeconfig(); err == nil {
		paths = append(paths, own.path)
	}
	if self, err := user.Current(); err == nil {
		paths = append(paths, filepath.Join(self.HomeDir, clientcmd.RecommendedHomeDir, clientcmd.RecommendedFileName))
	}
	for _, path := range slices.Compact(paths) {
		if err := removeContext(path, admin.Clusters[contextName].CertificateAuthorityData); err != nil && !errors.Is(err, fs.ErrNotExist) {
			left = append(left, fmt.Sprintf("%s stays as it was (%v).", path, err))
		}
	}
	return left
}

// removeContext leaves alone a context of the same name that is another cluster's.
func removeContext(path string, ca []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	file, err := clientcmd.LoadFromFile(path)
	if err != nil || file.Clusters[contextName] == nil || !bytes.Equal(file.Clusters[contextName].CertificateAuthorityData, ca) {
		return err
	}
	delete(file.Clusters, contextName)
	delete(file.AuthInfos, contextName)
	delete(file.Contexts, contextName)
	if file.CurrentContext == contextName {
		file.CurrentContext = ""
	}
	data, err := clientcmd.Write(*file)
	if err != nil {
		return err
	}
	if err := atomicfile.Write(path, data, info.Mode().Perm()); err != nil {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	return os.Lchown(path, int(owner.Uid), int(owner.Gid))
}
