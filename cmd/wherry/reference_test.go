package main

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wherry.dev/wherry/apis/config"
)

//go:generate go test -vet=off -run TestReferenceIsCurrent -update-reference

var updateReference = flag.Bool("update-reference", false, "write docs/reference.md")

func TestReferenceIsCurrent(t *testing.T) {
	const path = "../../docs/reference.md"
	want := reference(t)
	if *updateReference {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := os.ReadFile(path); string(got) != want {
		t.Errorf("docs/reference.md is not what the commands say (%v): run go generate ./cmd/wherry", err)
	}
}

func TestEveryCommandHasAnExample(t *testing.T) {
	for _, cmd := range commandsUnder(rootCommand()) {
		if cmd.Short == "" || cmd.Runnable() && cmd.Example == "" {
			t.Errorf("%s lacks a summary or an example", cmd.CommandPath())
		}
	}
}

func commandsUnder(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			all = append(all, commandsUnder(sub)...)
		}
	}
	return all
}

func reference(t *testing.T) string {
	var page strings.Builder
	page.WriteString("# Command and config reference\n\n<!-- Generated from the commands by go generate ./cmd/wherry. DO NOT EDIT. -->\n\n" +
		"`wherry completion bash`, `zsh`, `fish` or `powershell` prints a script that completes all of these, and `wherry kubectl`.\n")
	settings := pflag.NewFlagSet("", pflag.ContinueOnError)
	settings.SortFlags = false
	bindJoinFlags(settings, new(config.Config))

	for _, cmd := range commandsUnder(rootCommand()) {
		if !cmd.Runnable() {
			continue
		}
		fmt.Fprintf(&page, "\n## %s\n\n%s.\n\n", strings.TrimSuffix(cmd.UseLine(), " [flags]"), cmd.Short)
		if cmd.Long != "" {
			fmt.Fprintf(&page, "%s\n\n", cmd.Long)
		}
		fmt.Fprintf(&page, "```sh\n%s\n```\n", strings.TrimPrefix(strings.ReplaceAll(cmd.Example, "\n  ", "\n"), "  "))
		isDaemon := slices.Contains([]string{"wherry up", "wherry join"}, cmd.CommandPath())
		var rows []string
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if !f.Hidden && (!isDaemon || settings.Lookup(f.Name) == nil) {
				rows = append(rows, describeFlag(f))
			}
		})
		if len(rows) > 0 {
			fmt.Fprintf(&page, "\n| Flag | Default | Meaning |\n|---|---|---|\n%s\n", strings.Join(rows, "\n"))
		}
		if isDaemon {
			page.WriteString("\nIts other flags are the [settings](#settings).\n")
		}
	}

	page.WriteString("\n## Settings\n\nThese are the flags of `wherry up` and `wherry join`, and the keys of their config file. " +
		"`--token` and `--control-plane` are only for `join`.\n\n| Key | Flag | Default | Meaning |\n|---|---|---|---|\n")
	keys := map[string]string{}
	for field := range reflect.TypeFor[config.Config]().Fields() {
		keys[strings.ToLower(field.Tag.Get("json"))] = field.Tag.Get("json")
	}
	settings.VisitAll(func(f *pflag.Flag) {
		key := strings.ReplaceAll(f.Name, "-", "")
		if keys[key] == "" {
			t.Errorf("--%s has no key in the config file", f.Name)
		}
		fmt.Fprintf(&page, "| `%s` %s\n", keys[key], describeFlag(f))
	})
	return page.String()
}

func describeFlag(f *pflag.Flag) string {
	value, usage := pflag.UnquoteUsage(f)
	name := "--" + f.Name
	if f.Shorthand != "" {
		name = "-" + f.Shorthand + ", " + name
	}
	if f.NoOptDefVal == "" {
		name += " " + strings.ToUpper(value)
	}
	fallback := "`" + f.DefValue + "`"
	if f.Name == "data-dir" {
		fallback = "`/var/lib/wherry`; without root, `wherry` in the XDG data folder"
	} else if slices.Contains([]string{"", "[]", "false"}, f.DefValue) {
		fallback = ""
	}
	if before, after, ok := strings.Cut(usage, " (default "); ok {
		usage, fallback = before, strings.TrimSuffix(after, ")")
	}
	return fmt.Sprintf("| `%s` | %s | %s |", name, fallback, strings.ReplaceAll(usage, "|", `\|`))
}
