package main

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/component-base/cli"
	kubectlcmd "k8s.io/kubectl/pkg/cmd"
	kubectlutil "k8s.io/kubectl/pkg/cmd/util"
)

func kubectlCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "kubectl",
		Short:              "Run kubectl, which is built in",
		Long:               "Runs kubectl. So does a link to this program that is named kubectl.",
		Example:            "  wherry kubectl get pods --all-namespaces\n  sudo ln -s \"$(command -v wherry)\" /usr/local/bin/kubectl",
		DisableFlagParsing: true,
		ValidArgsFunction:  completeThroughKubectl(),
		Run:                func(_ *cobra.Command, args []string) { runKubectl(args) },
	}
}

// calledAsKubectl reports whether the binary was started through a link of that name.
func calledAsKubectl() bool { return filepath.Base(os.Args[0]) == "kubectl" }

// runKubectl hands the process over to kubectl, which reads os.Args and exits by itself on failure.
func runKubectl(args []string) {
	os.Args = append([]string{"kubectl"}, args...)
	kubectlutil.CheckErr(cli.RunNoErrOutput(kubectlcmd.NewDefaultKubectlCommand()))
}

// completeThroughKubectl lets kubectl answer the shell, as if the words had followed one of its own commands.
// Building kubectl's commands takes a while, so they are no part of ours.
func completeThroughKubectl(command ...string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
		// The shell ran: wherry __complete COMMAND WORDS...
		runKubectl(slices.Concat(os.Args[1:2], command, os.Args[3:]))
		os.Exit(0)
		return nil, cobra.ShellCompDirectiveError
	}
}
