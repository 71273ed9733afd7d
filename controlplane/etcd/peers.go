package etcd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

const (
	// PeerName is in the certificate of every member, so that none depends on its address.
	PeerName = "peer.wherry.internal"

	// LostQuorumAdvice leaves the volumes out, since restoring them would undo what pods have written meanwhile.
	LostQuorumAdvice = "If they are gone for good, run wherry backup save --no-volumes here, and restore that"

	maxMembers  = 7
	changeRetry = 250 * time.Millisecond
	// changeTimeout outlasts the five seconds for which etcd wants members connected before it trusts them.
	changeTimeout = 15 * time.Second
	// waitNotice is how long a member waits for the others in silence.
	waitNotice = 10 * time.Second
)

func peerURL(addr netip.AddrPort) url.URL { return url.URL{Scheme: "https", Host: addr.String()} }

func (c Config) peerTLS() transport.TLSInfo {
	return transport.TLSInfo{
		CertFile: c.PeerCert, KeyFile: c.PeerCert, TrustedCAFile: c.PeerCA,
		ClientCertAuth: true, ServerName: PeerName, SkipClientSANVerify: true,
	}
}

func (m *Member) members() []*membership.Member { return m.server.Cluster().Members() }

// Alone reports whether there is no other member.
func (m *Member) Alone() bool {
	members := m.members()
	return len(members) == 1 && members[0].ID == m.server.MemberID()
}

// Voters is the number of members of which most must agree.
func (m *Member) Voters() int {
	return len(slices.DeleteFunc(m.members(), func(member *membership.Member) bool { return member.IsLearner }))
}

// Await returns once the member is in touch with most of the others.
func (m *Member) Await(ctx context.Context) error {
	if m.Alone() && len(m.config.Others) == 0 {
		return nil
	}
	if m.server.IsIDRemoved(uint64(m.server.MemberID())) {
		return ErrRemoved
	}
	if err := m.listen(); err != nil {
		return err
	}
	message := "Waiting for the other servers, since most must be up and reach each other's peer port. " + LostQuorumAdvice
	if len(m.config.Others) > 0 {
		message = "Waiting for a copy of the store, which the other servers must be able to send to this host's peer port"
	}
	notice := time.AfterFunc(waitNotice, func() { klog.FromContext(ctx).Error(nil, message, "port", m.config.Peer.Port()) })
	defer notice.Stop()
	// etcd's own signal of readiness takes many seconds more whenever its first proposal is lost.
	for {
		// A member that lags far behind cannot catch up until the others know where to send a copy of the store.
		if m.server.Lead() != 0 {
			_ = m.announce(ctx)
		}
		try, cancel := context.WithTimeout(ctx, m.server.Cfg.ElectionTimeout())
		err := m.server.LinearizableReadNotify(try)
		if cancel(); err == nil {
			return m.change(ctx, m.announce)
		}
		select {
		case <-m.server.StoppingNotify():
			return m.stopped()
		case <-ctx.Done():
			return ctx.Err()
		default:
		}
	}
}

func (m *Member) listen() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.peers != nil {
		return nil
	}
	listener, err := transport.NewListenerWithOpts(m.config.Peer.String(), "https",
		transport.WithTLSInfo(new(m.config.peerTLS())), transport.WithTimeout(rafthttp.ConnReadTimeout, rafthttp.ConnWriteTimeout))
	if err != nil {
		return fmt.Errorf("cannot listen for other servers (%w): choose another port with --peer-port", err)
	}
	m.peers = &http.Server{Handler: etcdhttp.NewPeerHandler(m.server.Logger(), m.server), ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = m.peers.Serve(listener) }() // It ends with Close.
	return nil
}

// announce tells the others if this member's address has changed. It still reaches them, since it dials them itself.
func (m *Member) announce(ctx context.Context) error {
	self, urls := m.server.Cluster().Member(m.server.MemberID()), []string{new(peerURL(m.config.Peer)).String()}
	if self == nil || slices.Equal(self.PeerURLs, urls) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, m.server.Cfg.ElectionTimeout())
	defer cancel()
	self.PeerURLs = urls
	_, err := m.server.UpdateMember(ctx, *self)
	return err
}

// change repeats a change of the membership for as long as its error may pass.
func (m *Member) change(ctx context.Context, try func(context.Context) error) (err error) {
	_ = wait.PollUntilContextTimeout(ctx, changeRetry, changeTimeout, true, func(ctx context.Context) (bool, error) {
		err = try(ctx)
		return err == nil, nil
	})
	if errors.Is(err, etcderrors.ErrUnhealthy) || errors.Is(err, etcderrors.ErrNotEnoughStartedMembers) {
		return errors.New("too few servers would be up for the store to work: start or remove those that are down")
	}
	return err
}

// Promote gives a member that has caught up its vote. Until then, its failure costs the others nothing.
func (m *Member) Promote(ctx context.Context) error {
	return m.change(ctx, func(ctx context.Context) error {
		if !m.server.IsLearner() {
			return nil
		}
		_, err := m.server.PromoteMember(ctx, uint64(m.server.MemberID()))
		return err
	})
}

// find returns the member of a name or, if it has never started and so has none, the one at an address.
func (m *Member) find(name string, peer netip.AddrPort) *membership.Member {
	for _, member := range m.members() {
		if member.Name == name || (member.Name == "" && slices.Contains(member.PeerURLs, new(peerURL(peer)).String())) {
			return member
		}
	}
	return nil
}

// Votes reports whether a server's member has its vote.
func (m *Member) Votes(name string, peer netip.AddrPort) bool {
	member := m.find(name, peer)
	return member != nil && !member.IsLearner
}

// Admit adds a learner at an address, and returns what it needs as Config.Others.
func (m *Member) Admit(ctx context.Context, peer netip.AddrPort) (others []string, err error) {
	m.sole.set(false)
	if err := m.listen(); err != nil {
		return nil, err
	}
	if err := m.change(ctx, m.announce); err != nil {
		return nil, err
	}
	address := peerURL(peer)
	for _, member := range m.members() {
		switch {
		case !slices.Contains(member.PeerURLs, address.String()):
			others = append(others, member.PeerURLs...)
		case !member.IsLearner:
			return nil, fmt.Errorf("another server is at %s: first remove it with wherry server remove", peer)
		default:
			if err := m.remove(ctx, member.ID); err != nil {
				return nil, err
			}
		}
	}
	if len(others) >= maxMembers {
		return nil, fmt.Errorf("a cluster has at most %d servers", maxMembers)
	}
	learner := membership.NewMemberAsLearner("", types.URLs{address}, "", new(time.Now()))
	return others, m.change(ctx, func(ctx context.Context) error {
		if m.server.IsMemberExist(learner.ID) {
			return nil
		}
		_, err := m.server.AddMember(ctx, *learner)
		return err
	})
}

// Remove puts a server's member out, if it has one.
func (m *Member) Remove(ctx context.Context, name string, peer netip.AddrPort) error {
	if member := m.find(name, peer); member != nil {
		return m.remove(ctx, member.ID)
	}
	return nil
}

func (m *Member) remove(ctx context.Context, id types.ID) error {
	return m.change(ctx, func(ctx context.Context) error {
		if !m.server.IsMemberExist(id) {
			return nil
		}
		// A leader that is removed takes the writes under way with it, and leaves the others to wait for an election.
		if m.server.Leader() == id {
			handover, cancel := context.WithTimeout(ctx, m.server.Cfg.ElectionTimeout())
			defer cancel()
			if err := m.server.MoveLeader(handover, uint64(id), uint64(m.server.MemberID())); err != nil {
				return err
			}
		}
		_, err := m.server.RemoveMember(ctx, uint64(id))
		return err
	})
}
