package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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

// Generation returns a number that changes with each transaction on any table.
func Generation() (uint32, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request},
		Data:   make([]byte, headerLength),
	})
	if err != nil {
		return 0, err
	}
	for _, reply := range replies {
		attributes, err := netlink.NewAttributeDecoder(reply.Data[min(headerLength, len(reply.Data)):])
		for err == nil && attributes.Next() {
			if attributes.ByteOrder = binary.BigEndian; attributes.Type() == unix.NFTA_GEN_ID {
				return attributes.Uint32(), attributes.Err()
			}
		}
	}
	return 0, errors.New("the kernel gave no generation of its nftables rules")
}
