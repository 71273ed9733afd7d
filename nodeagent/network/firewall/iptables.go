package firewall

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"wherry.dev/wherry/nodeagent/network/nft"
)

// Table is the table that holds the rules, in either flavour.
const Table = "filter"

// A program is the iptables command of one flavour. Rules go through it, not netlink, so that it can
// still read its own table.
type program string

// programsInUse asks the kernel which flavours have a filter table. Running a program would create one.
func programsInUse(ctx context.Context) ([]program, error) {
	chains, err := nft.Chains(Table)
	if err != nil {
		return nil, err
	}
	var programs []program
	for _, flavour := range []struct {
		inUse         bool
		name, version string
	}{
		{slices.Contains(chains, "FORWARD") || slices.Contains(chains, "INPUT"), "iptables-nft", "nf_tables"},
		{slices.Contains(legacyTables(), Table), "iptables-legacy", "legacy"},
	} {
		if !flavour.inUse {
			continue
		}
		if _, err := exec.LookPath(flavour.name); err == nil {
			programs = append(programs, program(flavour.name))
		} else if version, _ := run(ctx, "", "iptables", "--version"); strings.Contains(version, flavour.version) {
			programs = append(programs, "iptables")
		}
	}
	return programs, nil
}

func legacyTables() []string {
	// Not /proc/net, which shows the main thread: that may be visiting a pod.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	names, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names")
	return strings.Fields(string(names))
}

func (p program) list(ctx context.Context) ([]string, error) {
	text, err := run(ctx, "", string(p), "--wait", "5", "--list-rules")
	return strings.Split(text, "\n"), err
}

func (p program) restore(ctx context.Context, script string) error {
	_, err := run(ctx, script, string(p)+"-restore", "--wait", "5", "--noflush")
	return err
}

func run(ctx context.Context, input, name string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("letting pod traffic through the firewall with %s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), nil
}
