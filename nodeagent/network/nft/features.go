package nft

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// A feature is something that a kernel can be built without, and a chain that needs it.
type feature struct {
	name  string
	hook  Hook
	needs Rule
}

// features are ordered so that each needs only those before it.
var features = []feature{
	{"nftables for IPv4 (module nf_tables)", FilterInput, Accept},
	{"connection tracking with marks (module nft_ct, CONFIG_NF_CONNTRACK_MARK)", FilterInput, Mark(1)},
	{"NAT chains (module nft_chain_nat)", NATPrerouting, Accept},
	{"destination NAT (module nft_nat)", NATPrerouting, DNAT(unix.IPPROTO_TCP, netip.AddrPortFrom(netip.IPv4Unspecified(), 1))},
	{"masquerading (module nft_masq)", NATPostrouting, Masquerade},
	{"route look-ups in rules (module nft_fib_ipv4)", RawPrerouting, Spoofed},
	{"random numbers in rules (module nft_numgen)", FilterInput, OneIn(2)},
	{"rejecting packets (module nft_reject_ipv4)", FilterInput, Reject},
	{"rejecting packets before routing (found in newer kernels)", NATPrerouting, Reject},
}

// explain names the missing feature behind a failed transaction, of which the kernel says only "no such file".
func explain(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: the agent needs root, or CAP_NET_ADMIN", err)
	}
	if name, ok := firstMissing(features); ok {
		return fmt.Errorf("the kernel lacks %s: %w", name, err)
	}
	return err
}

// firstMissing tries each feature in a transaction that also removes it, so no packet meets the rule.
func firstMissing(features []feature) (string, bool) {
	scratch := &nftables.Table{Name: TableName + "-probe", Family: table.Family}
	for _, f := range features {
		var conn nftables.Conn
		chain := f.hook.chain("probe")
		chain.Table = conn.AddTable(scratch)
		conn.AddRule(&nftables.Rule{Table: scratch, Chain: conn.AddChain(chain), Exprs: f.needs})
		conn.DelTable(scratch)
		if conn.Flush() != nil {
			return f.name, true
		}
	}
	return "", false
}
