package controlplane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/join"
)

// TwoServers is the warning for a cluster whose embedded store has two voters.
const TwoServers = "With two servers, both are needed: if either is down, the API stops. Add a third, and any one may fail"

// servers changes who the cluster's servers are.
type servers struct{ *ControlPlane }

func named(view roster.View, name string) (roster.Server, bool) {
	i := slices.IndexFunc(view.Servers, func(s roster.Server) bool { return s.Name == name })
	if i < 0 {
		return roster.Server{}, false
	}
	return view.Servers[i], true
}

func (c servers) Has(name string) bool {
	_, found := named(c.roster.View(), name)
	return found
}

func (c servers) Admit(ctx context.Context, name string, server join.Server) (grant *join.ServerGrant, err error) {
	c.admitting.Lock()
	defer c.admitting.Unlock()
	switch {
	case c.opts.Address.IsLoopback():
		return nil, errors.New("this server has only a loopback address")
	case server.API.Port() != c.api().Port():
		return nil, fmt.Errorf("all servers use one port for the API: add --port %d", c.api().Port())
	case server.Peer.IsValid() == c.external():
		return nil, errors.New("either all servers have --etcd-servers, or none has")
	}
	view, err := c.roster.Current(ctx)
	if err != nil {
		return nil, err
	}
	for _, other := range view.Servers {
		if other.Name != name && other.API != server.API {
			continue
		}
		if other.Up || (c.member != nil && c.member.Votes(other.ID, other.Peer)) {
			return nil, fmt.Errorf("the server %s has that name or address: first run wherry server remove %[1]s on another", other.Name)
		}
		// It is left from a join that was cut short.
		if err := c.strikeOff(ctx, other.Record); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(c.roster.Share(ctx), c.change(func(id *identity) { id.Shared = true })); err != nil {
		return nil, err
	}
	if err := c.roster.Put(ctx, roster.Record{ID: server.ID, Name: name, API: server.API, Peer: server.Peer}); err != nil {
		return nil, err
	}
	grant = &join.ServerGrant{}
	if grant.Keys, err = json.Marshal(c.identity.keys); err != nil || c.member == nil {
		return grant, err
	}
	if grant.Members, err = c.member.Admit(ctx, server.Peer); err == nil && c.member.Voters() == 1 {
		klog.FromContext(ctx).Info(TwoServers)
	}
	return grant, err
}

// Remove puts another server out of the cluster, whether it is up or not. Its Node stays, as an ordinary one.
func (c servers) Remove(ctx context.Context, name string) error {
	c.admitting.Lock()
	defer c.admitting.Unlock()
	view, err := c.roster.Current(ctx)
	if err != nil {
		return fmt.Errorf("most servers must be up to remove one (%w). %s", err, etcd.LostQuorumAdvice)
	}
	server, found := named(view, name)
	switch {
	case !found:
		return fmt.Errorf("there is no server %q: see wherry server list", name)
	case server.ID == c.identity.ServerID:
		return errors.New("a server cannot remove itself: run this on another")
	}
	return c.strikeOff(ctx, server.Record)
}

func (c servers) strikeOff(ctx context.Context, server roster.Record) error {
	if c.member != nil {
		if err := c.member.Remove(ctx, server.ID, server.Peer); err != nil {
			return err
		}
	}
	// The store may refuse, so it goes first. The record goes last, since a second try needs it.
	if err := c.server.Demote(ctx, server.Name); err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	return c.roster.Remove(ctx, server)
}

// Fragile reports whether the cluster has two servers and needs both.
func (c *ControlPlane) Fragile() bool { return c.member != nil && c.member.Voters() == 2 }
