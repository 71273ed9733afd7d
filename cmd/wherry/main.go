// Wherry is Kubernetes for the Docker hosts you already have.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"wherry.dev/wherry/cmd/wherry/terminal"
	"wherry.dev/wherry/internal/version"
)

func main() {
	if calledAsKubectl() {
		runKubectl(os.Args[1:])
		return
	}
	cmd, err := rootCommand().ExecuteC()
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		// A service manager shows the last line of a daemon, while a Compose project may have a list of faults.
		separator := "; "
		if cmd.HasParent() && cmd.Parent().Name() == "compose" {
			separator = "\n"
		}
		lines := strings.Split(err.Error(), "\n")
		for i := range lines {
			lines[i] = terminal.Escape(lines[i])
		}
		fmt.Fprintln(os.Stderr, "wherry:", strings.Join(lines, separator))
	}
	os.Exit(1)
}

func rootCommand() *cobra.Command {
	var showVersion string
	root := &cobra.Command{
		Use:           "wherry",
		Short:         "Kubernetes for the Docker hosts you already have",
		Example:       "  sudo wherry up\n  wherry compose up\n  wherry why deployment/web\n  source <(wherry completion bash)",
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			switch showVersion {
			case "":
				return cmd.Help()
			case "true":
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "wherry %s (Kubernetes API v%s)\n", version.Wherry(), version.Kubernetes)
			case "raw":
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "%#v\n", version.Info())
			default:
				err = fmt.Errorf("--version takes no value, or raw, but not %q", showVersion)
			}
			return err
		},
	}
	root.Flags().StringVar(&showVersion, "version", "", "print the version; --version=raw adds the commit and the state of the tree")
	root.Flags().Lookup("version").NoOptDefVal = "true"
	root.AddCommand(clusterCommands()...)
	root.AddCommand(composeCommand(), whyCommand(), doctorCommand(), resetCommand(), kubectlCommand())
	return root
}
