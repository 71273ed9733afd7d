package nft

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// A transaction is one datagram, and all its acknowledgements are queued before we read any.
	// The size is a limit, not an allocation.
	socketBuffer = 512 << 20

	// A list of elements is one attribute, whose length has 16 bits.
	elementsPerMessage = 128
)

// Conn writes the table and notices when others do. It is not safe for concurrent use. After an error,
// close it and open another, since answers may be left unread.
//
// It keeps its socket, because closing one after a deletion waits some milliseconds for the kernel.
type Conn struct {
	nft     *nftables.Conn
	watcher *watcher
}

// Open connects to the kernel. Until Close, changed is called with the name of each table of the ip
// family that another program changes, or with "" if any might have changed.
func Open(changed func(table string)) (*Conn, error) {
	var portID uint32
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) (err error) {
		portID, err = prepare(c)
		return err
	}))
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("the kernel lacks nftables (module nf_tables): %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("connecting to nftables: %w", err)
	}
	w, err := watch(portID, changed)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("watching nftables: %w", err), conn.CloseLasting())
	}
	return &Conn{nft: conn, watcher: w}, nil
}

// prepare widens a socket's buffers and returns its port id.
func prepare(c *netlink.Conn) (portID uint32, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		for forced, capped := range map[int]int{unix.SO_SNDBUFFORCE: unix.SO_SNDBUF, unix.SO_RCVBUFFORCE: unix.SO_RCVBUF} {
			// Root in a user namespace can have only what the sysctls allow.
			if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, forced, socketBuffer) != nil {
				_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, capped, socketBuffer)
			}
		}
		var name unix.Sockaddr
		name, err = unix.Getsockname(int(fd))
		if name, ok := name.(*unix.SockaddrNetlink); ok {
			portID = name.Pid
		}
	})
	return portID, errors.Join(controlErr, err)
}

// Close leaves the table as it is.
func (c *Conn) Close() {
	c.watcher.close()
	_ = c.nft.CloseLasting()
}

// Chains returns the names of the chains in a table of the ip family, and none if it does not exist.
func Chains(tableName string) ([]string, error) {
	return chains(&nftables.Conn{}, table.Family, tableName)
}

// InetChains is Chains for a table that covers both IPv4 and IPv6.
func InetChains(tableName string) ([]string, error) {
	return chains(&nftables.Conn{}, nftables.TableFamilyINet, tableName)
}

func chains(conn *nftables.Conn, family nftables.TableFamily, tableName string) ([]string, error) {
	all, err := conn.ListChainsOfTableFamily(family)
	if err != nil {
		return nil, fmt.Errorf("listing nftables chains: %w", err)
	}
	var names []string
	for _, chain := range all {
		if chain.Table.Name == tableName {
			names = append(names, chain.Name)
		}
	}
	return names, nil
}

// Replace makes want the whole table, whatever it held. Client sets that are still wanted keep their members.
func (c *Conn) Replace(want Objects) error {
	if c.refill(want) == nil {
		return nil
	}
	// Another version, or another program, left something that cannot be changed in place.
	c.nft.AddTable(table)
	c.nft.DelTable(table)
	c.nft.AddTable(table)
	if err := c.Update(Objects{}, want); err != nil {
		return explain(err)
	}
	return nil
}

func (c *Conn) refill(want Objects) error {
	names, err := chains(c.nft, table.Family, TableName)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return errors.New("there is no table")
	}
	sets, err := c.nft.GetSets(table)
	if err != nil {
		return err
	}
	// Adding the table wakes it, should someone have made it dormant.
	c.nft.AddTable(table)
	c.nft.FlushTable(table)
	for _, set := range sets {
		switch kind, wanted := want.Sets[set.Name]; {
		case set.Anonymous:
		case !wanted:
			c.nft.DelSet(set)
		case kind != ClientSet:
			c.nft.FlushSet(set)
		}
	}
	for _, name := range names {
		if _, wanted := want.Chains[name]; !wanted {
			c.nft.DelChain(Hook{}.chain(name))
		}
	}
	return c.Update(Objects{}, want)
}

// Update changes a part of the table from old to want, and writes only what differs.
func (c *Conn) Update(old, want Objects) error {
	staleChains, freshChains := differing(old.Chains, want.Chains), differing(want.Chains, old.Chains)

	// Whatever refers to an object is removed before it, and added after it.
	for _, name := range staleChains {
		c.nft.FlushChain(Hook{}.chain(name))
	}
	errs := []error{elements(c.nft.SetDeleteElements, old.Targets, want.Targets, false)}
	for _, name := range staleChains {
		if _, wanted := want.Chains[name]; !wanted {
			c.nft.DelChain(Hook{}.chain(name))
		}
	}
	for _, name := range differing(old.Sets, want.Sets) {
		c.nft.DelSet(old.Sets[name].set(name))
	}

	for _, name := range differing(want.Sets, old.Sets) {
		errs = append(errs, c.nft.AddSet(want.Sets[name].set(name), nil))
	}
	for _, name := range freshChains {
		c.nft.AddChain(want.Chains[name].Hook.chain(name))
	}
	for _, name := range freshChains {
		for _, rule := range want.Chains[name].Rules {
			c.nft.AddRule(&nftables.Rule{Table: table, Chain: Hook{}.chain(name), Exprs: rule})
		}
	}
	errs = append(errs, elements(c.nft.SetAddElements, want.Targets, old.Targets, true))

	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("encoding nftables rules: %w", err)
	}
	if err := c.nft.Flush(); err != nil {
		// One cause fails many messages, and the library reports each.
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			err = errno
		}
		return fmt.Errorf("committing nftables rules: %w", err)
	}
	return nil
}

// differing returns the names in a that b lacks or has otherwise, in order.
func differing[V Chain | SetKind](a, b map[string]V) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(a)), func(name string) bool {
		other, ok := b[name]
		return ok && reflect.DeepEqual(a[name], other)
	})
}

// elements passes to send the elements of a that b lacks or has otherwise.
func elements(send func(*nftables.Set, []nftables.SetElement) error, a, b map[Key]string, withVerdicts bool) error {
	byMap := map[string][]nftables.SetElement{}
	for key, chain := range a {
		if b[key] == chain {
			continue
		}
		element := nftables.SetElement{Key: key.bytes()}
		if withVerdicts {
			element.VerdictData = &expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}
		}
		byMap[key.Map] = append(byMap[key.Map], element)
	}
	for name, all := range byMap {
		for some := range slices.Chunk(all, elementsPerMessage) {
			if err := send(&nftables.Set{Table: table, Name: name}, some); err != nil {
				return err
			}
		}
	}
	return nil
}
