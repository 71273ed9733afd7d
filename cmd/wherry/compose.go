package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/compose-spec/compose-go/v2/types"
	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"wherry.dev/wherry/cmd/wherry/compose"
	"wherry.dev/wherry/cmd/wherry/terminal"
	"wherry.dev/wherry/internal/hostnet"
)

// composeFlags are common to the subcommands, and may come before or after their names.
type composeFlags struct {
	source  compose.Source
	cluster clientFlags
	timeout time.Duration
}

func composeCommand() *cobra.Command {
	var f composeFlags
	cmd := &cobra.Command{
		Use:     "compose",
		Short:   "Run a Compose project on the cluster",
		Example: "  wherry compose up\n  wherry compose -f compose.yaml -f compose.prod.yaml --profile debug up\n  wherry compose down",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	flags := cmd.PersistentFlags()
	flags.StringArrayVarP(&f.source.Files, "file", "f", nil, "Compose `file`; each further one overrides those before (default compose.yaml and its override)")
	flags.StringVarP(&f.source.Name, "project-name", "p", "", "`name` of the project (default the file's name key, or its folder)")
	flags.StringVar(&f.source.Dir, "project-directory", "", "`folder` that relative paths start from (default that of the first file)")
	flags.StringArrayVar(&f.source.EnvFiles, "env-file", nil, "`file` with variables (default .env)")
	flags.StringArrayVar(&f.source.Profiles, "profile", nil, "`profile` to enable")
	f.cluster.bind(flags, "the project's name")
	cmd.AddCommand(f.upCommand(), f.downCommand(), f.convertCommand())
	return cmd
}

// load returns the project and its namespace.
func (f *composeFlags) load(ctx context.Context) (*types.Project, string, error) {
	logrus.SetFormatter(warningFormatter{})
	project, err := compose.Load(ctx, f.source)
	if err != nil {
		return nil, "", err
	}
	return project, f.namespace(project.Name), nil
}

func (f *composeFlags) namespace(project string) string {
	return cmp.Or(f.cluster.namespace, compose.ObjectName(project))
}

// warningFormatter shows what compose-go logs, such as a variable that is not set.
type warningFormatter struct{}

func (warningFormatter) Format(entry *logrus.Entry) ([]byte, error) {
	return fmt.Appendf(nil, "note: %s\n", terminal.Escape(entry.Message)), nil
}

func (f *composeFlags) bindTimeout(cmd *cobra.Command) {
	cmd.Flags().DurationVar(&f.timeout, "timeout", 5*time.Minute, "longest wait for one service or volume")
}

func (f *composeFlags) upCommand() *cobra.Command {
	var copyVolumes bool
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Build, apply and wait until every service is ready",
		Long: "Builds and pulls the images, applies the project's objects, starts the services in the order of depends_on,\n" +
			"and removes those that are no longer in the file. It returns when all are ready.",
		Example: "  wherry compose up\n  wherry compose up --copy-volumes    # after docker compose stop",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := clientContext(cmd.Context())
			defer stop()
			project, namespace, err := f.load(ctx)
			if err != nil {
				return err
			}
			config, _, err := f.cluster.load()
			if err != nil {
				return err
			}
			shouldCopy := func(ctx context.Context, volume string) (bool, error) {
				if cmd.Flags().Changed("copy-volumes") {
					return copyVolumes, nil
				} else if !terminal.Is(cmd.InOrStdin()) {
					return false, fmt.Errorf("the Docker volume %s exists: add --copy-volumes to start with its data, or --copy-volumes=false to start without", volume)
				}
				return terminal.Confirm(ctx, cmd.InOrStdin(), cmd.OutOrStdout(), "The Docker volume "+volume+" exists. Start with a copy of its data?")
			}
			err = compose.Up(ctx, project, compose.Options{Config: config, Namespace: namespace, Out: cmd.OutOrStdout(), Timeout: f.timeout, ShouldCopy: shouldCopy})
			if err == nil {
				_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s is up. Try: kubectl -n %s get pods\n", project.Name, namespace)
			}
			return err
		},
	}
	f.bindTimeout(cmd)
	cmd.Flags().BoolVar(&copyVolumes, "copy-volumes", false, "start new volumes with the data of the project's Docker volumes, or with =false without it (default ask)")
	cmd.Flags().BoolP("detach", "d", false, "taken for habit's sake: up always returns when the services are ready")
	cmd.Flags().Bool("build", false, "taken for habit's sake: up always builds")
	return cmd
}

func (f *composeFlags) downCommand() *cobra.Command {
	var volumes bool
	cmd := &cobra.Command{
		Use:     "down",
		Short:   "Stop and remove the project's services, and keep its data",
		Example: "  wherry compose down\n  wherry compose -p shop down --volumes",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := clientContext(cmd.Context())
			defer stop()
			name := f.source.Name
			if name == "" {
				project, _, err := f.load(ctx)
				if err != nil {
					return errors.Join(err, errors.New("with -p NAME, down needs no file"))
				}
				name = project.Name
			}
			config, _, err := f.cluster.load()
			if err != nil {
				return err
			}
			return compose.Down(ctx, name, volumes, compose.Options{Config: config, Namespace: f.namespace(name), Out: cmd.OutOrStdout(), Timeout: f.timeout})
		},
	}
	f.bindTimeout(cmd)
	cmd.Flags().BoolVarP(&volumes, "volumes", "v", false, "delete the project's claims too, apart from those of external volumes")
	return cmd
}

func (f *composeFlags) convertCommand() *cobra.Command {
	hostname, _ := os.Hostname()
	var node string
	cmd := &cobra.Command{
		Use:   "convert",
		Short: "Print the project as Kubernetes objects",
		Long: "Prints what up would apply, secrets included. It needs no cluster. Building images, filling new volumes and\n" +
			"the order of depends_on are the work of up, and no part of the objects.",
		Example: "  wherry compose convert > shop.yaml",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := clientContext(cmd.Context())
			defer stop()
			project, namespace, err := f.load(ctx)
			if err != nil {
				return err
			}
			host := compose.Host{Node: cmp.Or(node, strings.ToLower(hostname)), Images: compose.LocalImages(ctx, project)}
			host.Addr, _ = hostnet.PrimaryAddress() // Only host-gateway needs it, and is refused without.
			stack, err := compose.Convert(project, namespace, host)
			if err != nil {
				return err
			}
			for _, note := range append(stack.Notes, stack.LeftToUp()...) {
				cmd.PrintErrln("note:", terminal.Escape(note))
			}
			return stack.WriteYAML(cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&node, "node-name", "", "`name` of the node for services that are tied to this machine (default the host name)")
	return cmd
}
