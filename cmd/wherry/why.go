package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wherry.dev/wherry/cmd/wherry/why"
)

const whyTimeout = time.Minute

func whyCommand() *cobra.Command {
	var cluster clientFlags
	var format outputFormat
	cmd := &cobra.Command{
		Use:   "why [KIND/NAME]",
		Short: "Say why something is not working, and what to do",
		Long: "Follows owners, Events, container states, logs, endpoints and policies down to the root cause.\n" +
			"With no argument it lists all that is unhealthy, in every namespace unless -n names one. It only reads.",
		Example:           "  wherry why\n  wherry why -n shop deployment/web\n  wherry why service/web -o json",
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: completeThroughKubectl("describe"),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := clientContext(cmd.Context())
			defer stop()
			ctx, cancel := context.WithTimeout(ctx, whyTimeout)
			defer cancel()
			report, err := askWhy(ctx, cluster, strings.Join(args, "/"))
			if err != nil {
				return err
			}
			return format.print(cmd.OutOrStdout(), report)
		},
	}
	cluster.bind(cmd.Flags(), "the context's")
	format.bind(cmd.Flags())
	return cmd
}

func askWhy(ctx context.Context, cluster clientFlags, subject string) (why.Report, error) {
	kind, name, _ := strings.Cut(subject, "/")
	if subject != "" && (kind == "" || name == "") {
		return why.Report{}, fmt.Errorf("%q is not KIND/NAME, such as deployment/web", subject)
	}
	config, namespace, err := cluster.load()
	if err != nil {
		return why.Report{}, err
	}
	client, err := why.New(config)
	switch {
	case err != nil:
		return why.Report{}, err
	case subject == "":
		return client.All(ctx, cluster.namespace)
	}
	return client.One(ctx, namespace, kind, name)
}

// An outputFormat is the value of -o.
type outputFormat string

func (f *outputFormat) bind(flags *pflag.FlagSet) {
	*f = "text"
	flags.VarP(f, "output", "o", "text or json")
}

func (f *outputFormat) String() string { return string(*f) }
func (f *outputFormat) Type() string   { return "format" }

func (f *outputFormat) Set(value string) error {
	if value != "text" && value != "json" {
		return errors.New("it must be text or json")
	}
	*f = outputFormat(value)
	return nil
}

func (f *outputFormat) print(out io.Writer, report fmt.Stringer) error {
	if *f == "text" {
		_, err := fmt.Fprint(out, report)
		return err
	}
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(report)
}
