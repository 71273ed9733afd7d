// Package firewall lets pod traffic through the host's iptables rules and firewalld, and turns on forwarding.
// An accept in Wherry's own table cannot undo a drop in another, such as Docker's FORWARD policy.
package firewall

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"wherry.dev/wherry/nodeagent/network/nft"
)

const (
	forwardChain = "WHERRY-FORWARD"
	inputChain   = "WHERRY-INPUT"

	// guardNote does nothing to packets. It tells the next agent that the DROP policy is ours to restore.
	guardNote = "-A " + forwardChain + " -m comment --comment wherry-turned-forwarding-on"

	forwardingSysctl = "/proc/sys/net/ipv4/ip_forward"
)

// Firewall keeps two chains in iptables' filter table, and a policy in firewalld. It is not safe for concurrent use.
type Firewall struct {
	// PodLinks starts the names of the pods' links.
	PodLinks string
	PodCIDR  netip.Prefix
	// ExposedMark is on the connections that the proxy has admitted from outside.
	ExposedMark uint32

	// guarding is set if the host would not forward at all but for Wherry.
	guarding bool
	// policyLoaded is set once firewalld has read its policy.
	policyLoaded bool
	// checked is how things stood before the last Ensure that succeeded.
	checked state
}

// A state is all that the rules depend on, while forwarding is on and legacy iptables is not in use.
type state struct {
	generation uint32
	uplink     string
}

// Ensure puts the rules into each flavour of iptables that is in use, and only then turns on forwarding.
// If forwarding was off, it also sets the FORWARD policy to DROP, as Docker would have: Docker does not
// once it finds forwarding on. The uplink is the name of the link with the node's address.
func (f *Firewall) Ensure(ctx context.Context, uplink string) error {
	setting, err := os.ReadFile(forwardingSysctl)
	if err != nil {
		return fmt.Errorf("reading whether the host forwards: %w", err)
	}
	forwarding := !bytes.HasPrefix(setting, []byte("0"))
	f.guarding = f.guarding || !forwarding

	// Listing the rules takes a process, which an idle host is spared.
	generation, _ := nft.Generation() // The kernel never counts zero, so after an error they are listed.
	now := state{generation, uplink}
	if generation != 0 && now == f.checked && forwarding && !slices.Contains(legacyTables(), Table) {
		return nil
	}
	programs, err := programsInUse(ctx)
	if err != nil {
		return err
	}
	if len(programs) == 0 && f.guarding {
		programs = []program{"iptables"}
	}
	// It comes first, since its reload may flush iptables.
	errs := []error{f.ensureFirewalld(ctx)}
	for _, p := range programs {
		errs = append(errs, f.ensureIn(ctx, p, uplink, !forwarding))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if f.checked = now; forwarding {
		return nil
	}
	if err := os.WriteFile(forwardingSysctl, []byte("1"), 0); err != nil {
		return fmt.Errorf("turning on forwarding: %w", err)
	}
	return nil
}

func (f *Firewall) ensureIn(ctx context.Context, p program, uplink string, turningOn bool) error {
	have, err := p.list(ctx)
	if err != nil {
		return err
	}
	f.guarding = f.guarding || slices.Contains(have, guardNote)
	if script := f.plan(have, uplink, turningOn); script != "" {
		return p.restore(ctx, script)
	}
	return nil
}

// plan returns input for iptables-restore that mends the listed rules, or nothing if they are right.
func (f *Firewall) plan(have []string, uplink string, turningOn bool) string {
	want := f.rules(uplink)
	var jumps []string
	for _, jump := range []string{"FORWARD -j " + forwardChain, "INPUT -j " + inputChain} {
		if !slices.Contains(have, "-A "+jump) {
			jumps = append(jumps, "-I "+jump)
		}
	}
	ours := slices.DeleteFunc(slices.Clone(have), func(line string) bool { return !strings.HasPrefix(line, "-A WHERRY-") })
	if len(jumps) == 0 && slices.Equal(ours, want) && !turningOn {
		return ""
	}
	// Declaring a chain empties it, in the same transaction.
	head := []string{"*filter", ":" + forwardChain + " - [0:0]", ":" + inputChain + " - [0:0]"}
	if f.guarding {
		head = append(head, ":FORWARD DROP [0:0]")
	}
	return strings.Join(slices.Concat(head, want, jumps, []string{"COMMIT\n"}), "\n")
}

// rules are spelled as iptables lists them.
func (f *Firewall) rules(uplink string) []string {
	const (
		forward = "-A " + forwardChain + " "
		known   = " -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT"
	)
	pods := f.PodLinks + "+"
	rules := []string{
		// Wherry's own table has let only nodes, pods and exposed ports get this far.
		forward + "-o " + pods + " -j ACCEPT",
		forward + "-i " + pods + known,
		forward + fmt.Sprintf("-m connmark --mark %#x/%#[1]x", f.ExposedMark) + known,
	}
	if strings.HasPrefix(uplink, "br-") {
		rules = append(rules, forward+"-i "+pods+" -o "+uplink+" -j ACCEPT")
	}
	rules = append(rules,
		// Docker decides who reaches its containers.
		forward+"-o docker0 -j RETURN",
		forward+"-o br-+ -j RETURN",
		forward+"-i "+pods+" -j ACCEPT",
	)
	if f.guarding {
		rules = append(rules, guardNote)
	}
	// Services that end on the host: DNS and the API.
	return append(rules, "-A "+inputChain+" -i "+pods+known)
}
