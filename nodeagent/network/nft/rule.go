package nft

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

// A Rule is matches followed by actions. Each value and function below gives a piece of one, and its
// comment is the piece as nft prints it.
type Rule []expr.Any

// Join makes one rule of pieces.
func Join(pieces ...Rule) Rule { return slices.Concat(pieces...) }

const (
	sourceOffset      = 12
	destinationOffset = 16
	portOffset        = 2
	loopbackIndex     = 1
	statusDNAT        = 1 << 5 // IPS_DST_NAT
	portUnreachable   = 3      // ICMP_PORT_UNREACH
)

var (
	// TCP is `meta l4proto tcp`.
	TCP = Rule{meta(expr.MetaKeyL4PROTO, 1), equal([]byte{unix.IPPROTO_TCP})}
	// FromLoopback is `iif lo`.
	FromLoopback = Rule{meta(expr.MetaKeyIIF, 1), equal(word(loopbackIndex))}
	// ToLoopback is `oif lo`.
	ToLoopback = Rule{meta(expr.MetaKeyOIF, 1), equal(word(loopbackIndex))}
	// FromHost is `fib saddr type local`.
	FromHost = Rule{&expr.Fib{Register: 1, FlagSADDR: true, ResultADDRTYPE: true}, equal(word(unix.RTN_LOCAL))}
	// ToHost is `fib daddr type local`.
	ToHost = Rule{&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}, equal(word(unix.RTN_LOCAL))}
	// Spoofed is `fib saddr . iif oif 0`: the source is not routed to the link that the packet came from.
	Spoofed = Rule{&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, equal(word(0))}
	// TurningBack is `fib daddr . iif oif != 0`: the destination is routed to the link that the packet came from.
	TurningBack = Rule{&expr.Fib{Register: 1, FlagDADDR: true, FlagIIF: true, ResultOIF: true}, unequal(word(0))}
	// Invalid is `ct state invalid`.
	Invalid = connectionHas(expr.CtKeySTATE, expr.CtStateBitINVALID)
	// Established is `ct state established,related`.
	Established = connectionHas(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	// New is `ct state new`.
	New = connectionHas(expr.CtKeySTATE, expr.CtStateBitNEW)
	// Translated is `ct status dnat`.
	Translated = connectionHas(expr.CtKeySTATUS, statusDNAT)

	// Accept is `accept`.
	Accept = Rule{&expr.Verdict{Kind: expr.VerdictAccept}}
	// Return is `return`.
	Return = Rule{&expr.Verdict{Kind: expr.VerdictReturn}}
	// Drop is `drop`.
	Drop = Rule{&expr.Verdict{Kind: expr.VerdictDrop}}
	// Reset is `reject with tcp reset`.
	Reset = Rule{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	// Reject is `reject`.
	Reject = Rule{&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: portUnreachable}}
	// Masquerade is `masquerade fully-random`. Random ports keep parallel connections from racing for one.
	Masquerade = Rule{&expr.Masq{FullyRandom: true}}
)

// FromLinks is `iifname "prefix*"`.
func FromLinks(prefix string) Rule { return Rule{meta(expr.MetaKeyIIFNAME, 1), equal([]byte(prefix))} }

// ToLinks is `oifname "prefix*"`.
func ToLinks(prefix string) Rule { return Rule{meta(expr.MetaKeyOIFNAME, 1), equal([]byte(prefix))} }

// ProtocolNumbers are those of the protocols that have ports.
var ProtocolNumbers = map[corev1.Protocol]uint8{
	corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP,
}

// ToPorts is `tcp dport first-last`, or the same for another protocol.
func ToPorts(protocol corev1.Protocol, first, last uint16) Rule {
	return Rule{
		meta(expr.MetaKeyL4PROTO, 1), equal([]byte{ProtocolNumbers[protocol]}), port(1),
		&expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: binaryutil.BigEndian.PutUint16(first), ToData: binaryutil.BigEndian.PutUint16(last)},
	}
}

// NotFrom is `ip saddr != prefix`.
func NotFrom(prefix netip.Prefix) Rule { return within(sourceOffset, prefix, unequal) }

// From is `ip saddr prefix`.
func From(prefix netip.Prefix) Rule { return within(sourceOffset, prefix, equal) }

// To is `ip daddr prefix`.
func To(prefix netip.Prefix) Rule { return within(destinationOffset, prefix, equal) }

// NotTo is `ip daddr != prefix`.
func NotTo(prefix netip.Prefix) Rule { return within(destinationOffset, prefix, unequal) }

// OneIn is `numgen random mod n 0`, or nothing if n is 1.
func OneIn(n int) Rule {
	if n == 1 {
		return nil
	}
	return Rule{&expr.Numgen{Register: 1, Type: unix.NFT_NG_RANDOM, Modulus: uint32(n)}, equal(word(0))}
}

// Marked is `ct mark & bit != 0`.
func Marked(bit uint32) Rule { return connectionHas(expr.CtKeyMARK, bit) }

// Mark is `ct mark set ct mark | bits`.
func Mark(bits uint32) Rule {
	return Rule{
		&expr.Ct{Register: 1, Key: expr.CtKeyMARK},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(^bits), Xor: word(bits)},
		&expr.Ct{Register: 1, Key: expr.CtKeyMARK, SourceRegister: true},
	}
}

// Remembered is `ip saddr @set`.
func Remembered(set string) Rule {
	return Rule{address(sourceOffset), &expr.Lookup{SourceRegister: 1, SetName: set}}
}

// Remember is `update @set { ip saddr timeout d }`. It ends the rule if the set is full.
func Remember(set string, d time.Duration) Rule {
	return Rule{address(sourceOffset), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: d}}
}

// ByAddress is `ip daddr . meta l4proto . th dport vmap @name`.
func ByAddress(name string) Rule {
	return Rule{address(destinationOffset), meta(expr.MetaKeyL4PROTO, unix.NFT_REG32_01), port(unix.NFT_REG32_02), verdictOf(name)}
}

// BySource is `ip saddr vmap @name`.
func BySource(name string) Rule { return Rule{address(sourceOffset), verdictOf(name)} }

// ByDestination is `ip daddr vmap @name`.
func ByDestination(name string) Rule { return Rule{address(destinationOffset), verdictOf(name)} }

// ByPort is `meta l4proto . th dport vmap @name`.
func ByPort(name string) Rule {
	return Rule{meta(expr.MetaKeyL4PROTO, 1), port(unix.NFT_REG32_01), verdictOf(name)}
}

// DNAT is `meta l4proto protocol dnat to target`. The match lets nft load what it has listed.
func DNAT(protocol uint8, target netip.AddrPort) Rule {
	return Rule{
		meta(expr.MetaKeyL4PROTO, 1), equal([]byte{protocol}),
		&expr.Immediate{Register: 1, Data: target.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(target.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2},
	}
}

// Goto is `goto chain`.
func Goto(chain string) Rule { return Rule{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

// Jump is `jump chain`.
func Jump(chain string) Rule { return Rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func within(offset uint32, prefix netip.Prefix, compare func([]byte) expr.Any) Rule {
	return Rule{address(offset), mask(net.CIDRMask(prefix.Bits(), 32)), compare(prefix.Masked().Addr().AsSlice())}
}

func connectionHas(key expr.CtKey, bit uint32) Rule {
	return Rule{&expr.Ct{Register: 1, Key: key}, mask(word(bit)), unequal(word(0))}
}

func address(offset uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4}
}

func port(register uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: portOffset, Len: 2}
}

func verdictOf(name string) expr.Any {
	return &expr.Lookup{SourceRegister: 1, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT, SetName: name}
}

func mask(bits []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: bits, Xor: word(0)}
}

func meta(key expr.MetaKey, register uint32) expr.Any {
	return &expr.Meta{Key: key, Register: register}
}
func equal(data []byte) expr.Any   { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }
func unequal(data []byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: data} }
func word(v uint32) []byte         { return binaryutil.NativeEndian.PutUint32(v) }
