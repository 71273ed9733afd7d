package nft

import (
	"encoding/binary"
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	portIDOffset = 12 // of nlmsg_pid in struct nlmsghdr
	headerLength = 4  // of struct nfgenmsg
	// tableAttribute holds the table's name in the messages about tables, chains, rules, sets and elements alike.
	tableAttribute = 1
)

// A watcher follows the kernel's announcements. The library's monitor would decode the rules of other
// programs, and cannot tell their transactions from ours.
type watcher struct {
	conn *netlink.Conn
	done chan struct{}
}

func watch(ownPortID uint32, changed func(table string)) (*watcher, error) {
	// The kernel drops the echo of our own transactions. A large one would overflow the socket, which
	// would look like a missed change and cause another.
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: portIDOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(word(ownPortID)), SkipTrue: 1},
		bpf.RetConstant{Val: ^uint32(0)},
		bpf.RetConstant{Val: 0},
	})
	if err != nil {
		return nil, err
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(conn.SetBPF(filter), conn.JoinGroup(unix.NFNLGRP_NFTABLES)); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	w := &watcher{conn: conn, done: make(chan struct{})}
	go w.run(changed)
	return w, nil
}

func (w *watcher) run(changed func(table string)) {
	defer close(w.done)
	for {
		messages, err := w.conn.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			changed("")
		} else if err != nil {
			return
		}
		for _, message := range messages {
			if name, ok := tableOf(message); ok {
				changed(name)
			}
		}
	}
}

func tableOf(m netlink.Message) (string, bool) {
	if len(m.Data) < headerLength || m.Data[0] != unix.NFPROTO_IPV4 && m.Data[0] != unix.NFPROTO_INET || m.Header.Type&0xff == unix.NFT_MSG_NEWGEN {
		return "", false
	}
	attributes, err := netlink.NewAttributeDecoder(m.Data[headerLength:])
	for err == nil && attributes.Next() {
		if attributes.Type() == tableAttribute {
			return attributes.String(), true
		}
	}
	return "", false
}

func (w *watcher) close() {
	_ = w.conn.Close()
	<-w.done
}
