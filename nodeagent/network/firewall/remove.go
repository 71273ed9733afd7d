package firewall

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"wherry.dev/wherry/nodeagent/network/nft"
)

// Remove takes Wherry's rules out of the host's firewall. It reports whether it was Wherry that turned forwarding on.
// That stays, with its DROP policy, since Docker may have come to rely on it.
func Remove(ctx context.Context) (turnedForwardingOn bool, err error) {
	programs, err := programsInUse(ctx)
	for _, p := range programs {
		have, failure := p.list(ctx)
		if script := removal(have); failure == nil && script != "" {
			failure = p.restore(ctx, script)
		}
		turnedForwardingOn, err = turnedForwardingOn || slices.Contains(have, guardNote), errors.Join(err, failure)
	}
	return turnedForwardingOn, errors.Join(err, removeFirewalldPolicy(ctx))
}

// FirewalldRuns reports whether firewalld has its rules in force.
func FirewalldRuns(ctx context.Context) bool {
	_, err := run(ctx, "", "firewall-cmd", "--state")
	return err == nil
}

// removeFirewalldPolicy reloads only a firewalld that has the policy, since a reload drops what is not permanent.
func removeFirewalldPolicy(ctx context.Context) error {
	if err := os.Remove(FirewalldPolicyFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	chains, err := nft.InetChains(FirewalldTable)
	if slices.ContainsFunc(chains, func(chain string) bool { return strings.HasSuffix(chain, "_wherry") }) && FirewalldRuns(ctx) {
		_, err = run(ctx, "", "firewall-cmd", "--reload")
	}
	return err
}

// removal returns input for iptables-restore that removes the chains and the jumps to them, or nothing if there are none.
func removal(have []string) string {
	var script []string
	for _, chain := range []string{forwardChain, inputChain} {
		if !slices.Contains(have, "-N "+chain) {
			continue
		}
		for _, line := range have {
			if rule, ok := strings.CutPrefix(line, "-A "); ok && strings.HasSuffix(rule, " -j "+chain) {
				script = append(script, "-D "+rule)
			}
		}
		script = append(script, "-F "+chain, "-X "+chain)
	}
	if len(script) == 0 {
		return ""
	}
	return strings.Join(slices.Concat([]string{"*filter"}, script, []string{"COMMIT\n"}), "\n")
}

// DropsInput reports whether iptables, in either flavour, turns away connections to the host that no rule accepts.
func DropsInput(ctx context.Context) (bool, error) {
	programs, err := programsInUse(ctx)
	for _, p := range programs {
		have, err := p.list(ctx)
		if err != nil {
			return false, err
		}
		if slices.ContainsFunc(have, func(line string) bool {
			return line == "-P INPUT DROP" || line == "-A INPUT -j DROP" || strings.HasPrefix(line, "-A INPUT -j REJECT")
		}) {
			return true, nil
		}
	}
	return false, err
}
