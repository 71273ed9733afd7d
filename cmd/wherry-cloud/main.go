// Wherry-cloud runs the machine controllers. It is a program of its own so that the providers' SDKs cost others nothing.
package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/controllers"
	"wherry.dev/wherry/internal/version"
)

// maxVerbosity stays below the levels at which client-go logs bodies, and so tokens.
const maxVerbosity = 6

func main() {
	if err := command().ExecuteContext(ctrl.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "wherry-cloud:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(1)
	}
}

func command() *cobra.Command {
	var file string
	var verbosity int
	rules, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	cmd := &cobra.Command{
		Use:     "wherry-cloud --cloud-config FILE",
		Short:   "Make the hosts of a Wherry cluster from Machines and MachinePools",
		Long:    "Runs the machine controllers in the foreground. It finds the cluster as kubectl does, or else runs in one of its pods.",
		Example: "  wherry-cloud --cloud-config cloud.conf --context wherry",
		Version: version.Wherry(), Args: cobra.NoArgs, SilenceUsage: true, SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if file == "" {
				return errors.New("--cloud-config is needed")
			}
			log := logr.FromSlogHandler(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.Level(1 - min(verbosity, maxVerbosity))}))
			ctrl.SetLogger(log)
			klog.SetLogger(log)
			providers, err := loadProviders(cmd.Context(), file)
			if err != nil {
				return fmt.Errorf("cloud config %s: %w", file, err)
			}
			cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
			if err != nil {
				return err
			}
			cluster.QPS = -1
			fmt.Fprintf(cmd.OutOrStdout(), "Looking after the machines of %s.\n", cluster.Host)
			return controllers.Run(cmd.Context(), cluster, providers, cloud.DefaultTiming)
		},
	}
	cmd.Flags().StringVar(&file, "cloud-config", "", "INI `file` with a section for each provider")
	cmd.Flags().StringVar(&rules.ExplicitPath, "kubeconfig", "", "`file` with the cluster's address and credentials")
	cmd.Flags().StringVar(&overrides.CurrentContext, "context", "", "`name` of the context in it")
	cmd.Flags().IntVarP(&verbosity, "verbosity", "v", 0, "0 logs only trouble; each step up to 6 logs more")
	return cmd
}
