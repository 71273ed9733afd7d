package nft

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
)

// CheckKernel names the first feature that the kernel lacks.
func CheckKernel() error {
	if name, ok := firstMissing(features); ok {
		return fmt.Errorf("the kernel lacks %s", name)
	}
	return nil
}

// A Barrier is a chain, of any table, that drops the IPv4 packets which none of its rules accepts.
type Barrier struct {
	Family, Table, Chain string
	// Forwarding is set for a chain that sees packets on their way through, and unset for one that sees the host's own.
	Forwarding bool
}

// Barriers returns those on the hooks for input and for forwarding.
func Barriers() ([]Barrier, error) {
	chains, err := new(nftables.Conn).ListChains()
	var barriers []Barrier
	for _, c := range chains {
		family := map[nftables.TableFamily]string{nftables.TableFamilyIPv4: "ip", nftables.TableFamilyINet: "inet"}[c.Table.Family]
		if family == "" || c.Hooknum == nil || c.Policy == nil || *c.Policy != nftables.ChainPolicyDrop {
			continue
		}
		if forwarding := *c.Hooknum == *nftables.ChainHookForward; forwarding || *c.Hooknum == *nftables.ChainHookInput {
			barriers = append(barriers, Barrier{family, c.Table.Name, c.Name, forwarding})
		}
	}
	return barriers, err
}

// RemoveTable removes Wherry's table, if there is one.
func RemoveTable() error {
	var conn nftables.Conn
	tables, err := conn.ListTablesOfFamily(table.Family)
	if err != nil || !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == TableName }) {
		return err
	}
	conn.DelTable(table)
	return conn.Flush()
}
