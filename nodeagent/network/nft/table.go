// Package nft owns Wherry's one nftables table. Callers describe its contents as values; this package
// commits them, or the difference between two of them, over netlink in one transaction.
package nft

import (
	"maps"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
)

// TableName is the name of the table, in the ip family.
const TableName = "wherry"

var table = &nftables.Table{Name: TableName, Family: nftables.TableFamilyIPv4}

// Objects are the contents of the table, or a part of them.
type Objects struct {
	Chains map[string]Chain
	Sets   map[string]SetKind
	// Targets holds the elements of verdict maps: the chain to go to for each key.
	Targets map[Key]string
}

// NewObjects returns an empty value that can be added to.
func NewObjects() Objects {
	return Objects{Chains: map[string]Chain{}, Sets: map[string]SetKind{}, Targets: map[Key]string{}}
}

// Add copies other into o.
func (o Objects) Add(other Objects) {
	maps.Copy(o.Chains, other.Chains)
	maps.Copy(o.Sets, other.Sets)
	maps.Copy(o.Targets, other.Targets)
}

// Chain is a list of rules. One with a hook is a base chain.
type Chain struct {
	Hook  Hook
	Rules []Rule
}

// Hook is a place on a packet's way through the kernel.
type Hook struct {
	kind     nftables.ChainType
	number   *nftables.ChainHook
	priority nftables.ChainPriority
}

// The hooks in use. Translation comes just before iptables' own, so that the order is not left to chance.
var (
	RawPrerouting    = Hook{nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -300}
	NATPrerouting    = Hook{nftables.ChainTypeNAT, nftables.ChainHookPrerouting, -101}
	NATOutput        = Hook{nftables.ChainTypeNAT, nftables.ChainHookOutput, -101}
	FilterPrerouting = Hook{nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -150}
	FilterInput      = Hook{nftables.ChainTypeFilter, nftables.ChainHookInput, -1}
	FilterOutput     = Hook{nftables.ChainTypeFilter, nftables.ChainHookOutput, -1}
	FilterForward    = Hook{nftables.ChainTypeFilter, nftables.ChainHookForward, -1}
	NATPostrouting   = Hook{nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 99}
)

func (h Hook) chain(name string) *nftables.Chain {
	chain := &nftables.Chain{Table: table, Name: name}
	if h.number != nil {
		chain.Type, chain.Hooknum, chain.Priority = h.kind, h.number, &h.priority
	}
	return chain
}

// SetKind is the shape of a set.
type SetKind int

const (
	// AddressMap is a verdict map keyed by address, protocol and port.
	AddressMap SetKind = iota + 1
	// PortMap is a verdict map keyed by protocol and port.
	PortMap
	// HostMap is a verdict map keyed by address.
	HostMap
	// ClientSet holds source addresses that rules add and that expire.
	ClientSet
)

// set describes a set with plain types only: some versions of nft crash on the type descriptions that
// others store. It gives no size, for which the kernel would allocate at once.
func (k SetKind) set(name string) *nftables.Set {
	// The kernel wants an id, but finds sets by name first.
	set := &nftables.Set{Table: table, Name: name, ID: 1, IsMap: true, DataType: nftables.TypeVerdict}
	switch k {
	case AddressMap:
		set.KeyType = nftables.MustConcatSetType(nftables.TypeIPAddr, nftables.TypeInetProto, nftables.TypeInetService)
	case PortMap:
		set.KeyType = nftables.MustConcatSetType(nftables.TypeInetProto, nftables.TypeInetService)
	case HostMap:
		set.KeyType = nftables.TypeIPAddr
	case ClientSet:
		set.KeyType, set.IsMap, set.Dynamic, set.HasTimeout = nftables.TypeIPAddr, false, true, true
	}
	return set
}

// Key names an element of a verdict map. In a PortMap it has no address, and in a HostMap nothing else.
type Key struct {
	Map      string
	Addr     netip.Addr
	Protocol uint8
	Port     uint16
}

// bytes pads each field to a register of four bytes.
func (k Key) bytes() []byte {
	if k.Protocol == 0 {
		return k.Addr.AsSlice()
	}
	port := binaryutil.BigEndian.PutUint16(k.Port)
	return append(k.Addr.AsSlice(), k.Protocol, 0, 0, 0, port[0], port[1], 0, 0)
}
