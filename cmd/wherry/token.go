package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/internal/join"
)

func tokenCommand() *cobra.Command {
	var dataDir string
	var lifetime time.Duration
	var spec v1alpha1.JoinTokenSpec
	create := &cobra.Command{
		Use:     "create",
		Short:   "Print a token with which other hosts can join, on a server's host",
		Example: "  sudo wherry token create --ttl 10m --single-use\n  kubectl get jointokens\n  kubectl delete jointoken ID",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if lifetime <= 0 {
				return errors.New("--ttl must be more than zero: every token expires")
			}
			admin, err := clientcmd.BuildConfigFromFlags("", filepath.Join(dataDir, adminKubeconfig))
			if err != nil {
				return fmt.Errorf("cannot read the server's credentials (%w): run this as the user, and with the --data-dir, of wherry up", err)
			}
			spec.Expires = metav1.NewTime(time.Now().Add(lifetime))
			token, err := join.CreateToken(cmd.Context(), admin, spec)
			if err != nil {
				return fmt.Errorf("creating the token: %w", err)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), token.Text())
			return err
		},
	}
	create.Flags().StringVar(&dataDir, "data-dir", defaultDataDir(), "the server's data folder")
	create.Flags().DurationVar(&lifetime, "ttl", time.Hour, "how long the token works")
	create.Flags().BoolVar(&spec.SingleUse, "single-use", false, "let only one host join with it")
	create.Flags().BoolVar(&spec.ControlPlane, "control-plane", false, "let hosts join as servers, which gives them all of the cluster's keys")
	cmd := &cobra.Command{Use: "token", Short: "Manage join tokens"}
	cmd.AddCommand(create)
	return cmd
}
