package firewall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-logr/logr"

	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/nodeagent/network/nft"
)

const (
	// FirewalldTable is the table in which firewalld keeps its rules. Newer versions let no other program write to it.
	FirewalldTable = "firewalld"
	// FirewalldPolicyFile is all that Wherry adds to firewalld.
	FirewalldPolicyFile = "/etc/firewalld/policies/wherry.xml"
)

// The zone ANY does not include the host, so the policy opens none of its ports. Services need nothing more, since
// firewalld accepts what has been translated.
const firewalldPolicy = `<?xml version="1.0" encoding="utf-8"?>
<policy priority="-100" target="CONTINUE">
  <short>Wherry</short>
  <description>Forwards the traffic of pods, which Wherry's own rules have judged. Wherry writes this file.</description>
  <ingress-zone name="ANY"/>
  <egress-zone name="ANY"/>
  <rule family="ipv4"><source address="%[1]s"/><accept/></rule>
  <rule family="ipv4"><destination address="%[1]s"/><accept/></rule>
</policy>
`

// ensureFirewalld gives a running firewalld its policy. A new policy takes a reload, which drops the settings that the
// administrator has not made permanent, so an agent asks for one only if the policy is missing, and only once.
func (f *Firewall) ensureFirewalld(ctx context.Context) error {
	chains, err := nft.InetChains(FirewalldTable)
	if err != nil || len(chains) == 0 {
		return err
	}
	want := fmt.Sprintf(firewalldPolicy, f.PodCIDR)
	have, _ := os.ReadFile(FirewalldPolicyFile) // If it cannot be read, writing it says why.
	inForce := slices.ContainsFunc(chains, func(chain string) bool { return strings.HasSuffix(chain, "_wherry") })
	if f.policyLoaded = f.policyLoaded || inForce; f.policyLoaded && string(have) == want {
		return nil
	}
	if !FirewalldRuns(ctx) { // Its table may outlive it.
		return nil
	}
	logr.FromContextOrDiscard(ctx).Info("Reloading firewalld with a policy that forwards the traffic of pods", "file", FirewalldPolicyFile)
	if err := errors.Join(os.MkdirAll(filepath.Dir(FirewalldPolicyFile), 0o750), atomicfile.Write(FirewalldPolicyFile, []byte(want), 0o644)); err != nil {
		return fmt.Errorf("letting pod traffic through firewalld: %w", err)
	}
	_, err = run(ctx, "", "firewall-cmd", "--reload")
	f.policyLoaded = err == nil
	return err
}
