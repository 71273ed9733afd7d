package main

import (
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"k8s.io/component-base/cli"
	kubectlcmd "k8s.io/kubectl/pkg/cmd"
	kubectlutil "k8s.io/kubectl/pkg/cmd/util"
)

func kubectlCommand() *cobra.Command {
	return &cobra.Command{
		Use:                "kubectl",
		Short:              "Run kubectl, which is built in",
		DisableFlagParsing: true,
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
