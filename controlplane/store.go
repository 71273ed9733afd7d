package controlplane

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/pki"
)

const (
	etcdFolder = "etcd"
	// ownerKey holds the fingerprint of the CA of the cluster that an external store belongs to.
	ownerKey = "/cluster"
)

func (c *ControlPlane) external() bool { return len(c.opts.Etcd.Servers) > 0 }

// peer is not valid with an external store.
func (c *ControlPlane) peer() netip.AddrPort {
	if c.external() {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(c.opts.Address, c.opts.PeerPort)
}

// establish reads the server's identity, or gets one: by joining a cluster, or by founding one. After joining,
// it returns the members that await this server's.
func (c *ControlPlane) establish(ctx context.Context) (members []string, err error) {
	dir := c.opts.Dir
	id, err := readIdentity(dir)
	switch {
	case err != nil:
		return nil, err
	case id != nil && id.HasStore:
		err = checkStore(dir, id, c.external())
	case id != nil && id.Shared && c.opts.Join == nil:
		err = errors.New("this server has not finished joining: run the same wherry join --control-plane again")
	case c.opts.Join != nil:
		id, members, err = c.join(ctx)
	case id == nil:
		id = &identity{ServerID: newName()}
		id.keys, err = newKeys(c.opts.Network)
	}
	if err != nil {
		return nil, err
	}
	if _, err := c.opts.Network(&id.Network); err != nil {
		return nil, err
	}
	c.identity = id
	if !id.HasStore || id.EtcdCA.Cert == nil {
		if id.External = c.external(); id.EtcdCA.Cert == nil {
			if id.EtcdCA, err = pki.NewRoot("wherry-etcd-ca"); err != nil {
				return nil, err
			}
		}
		err = id.save(dir)
	}
	return members, err
}

// checkStore refuses to go on without the store that a server had. With an empty one in its place, the agents
// would remove every pod.
func checkStore(dir *datadir.Dir, id *identity, external bool) error {
	switch {
	case id.External && !external:
		return errors.New("this cluster's data is in an external etcd: give --etcd-servers")
	case !id.External && external:
		return fmt.Errorf("this cluster's data is in %s, and cannot move to an external etcd: leave --etcd-servers out", dir.Path(etcdFolder))
	case !external && !etcd.Exists(dir.Path(etcdFolder)):
		return fmt.Errorf("the store in %s is missing: %s", dir.Path(etcdFolder), repairAdvice(dir, id))
	}
	return nil
}

func repairAdvice(dir *datadir.Dir, id *identity) string {
	if id.Shared {
		return "if most other servers work, remove this one there with wherry server remove, then reset this host and join again; if not, " + restoreAdvice(dir)
	}
	return restoreAdvice(dir)
}

func (c *ControlPlane) join(ctx context.Context) (*identity, []string, error) {
	id := &identity{ServerID: newName(), Shared: true}
	grant, err := c.opts.Join(ctx, join.Server{ID: id.ServerID, API: c.api(), Peer: c.peer(), NoAgent: !c.opts.Agent})
	if err != nil {
		return nil, nil, err
	}
	if err := json.Unmarshal(grant.Keys, &id.keys); err != nil {
		return nil, nil, fmt.Errorf("reading the cluster's keys: %w", err)
	}
	// An earlier try may have left a learner, which had no vote and has now been replaced.
	return id, grant.Members, os.RemoveAll(c.opts.Dir.Path(etcdFolder))
}

// AbandonJoin removes what a data folder has from a join as a server that did not finish, the cluster's keys
// above all. Its member of the store had no vote.
func AbandonJoin(dir *datadir.Dir) error {
	id, err := readIdentity(dir)
	if id == nil || id.HasStore || !id.Shared {
		return err
	}
	for _, name := range []string{etcdFolder, snapshotsFolder, certificatesFolder, datadir.ServerFile} {
		if err := os.RemoveAll(dir.Path(name)); err != nil {
			return err
		}
	}
	return nil
}

// openStore makes the store readable. awaitStore makes it work.
func (c *ControlPlane) openStore(ctx context.Context, members []string) (err error) {
	if c.external() {
		remote, err := c.opts.Etcd.Dial(ctx)
		if err != nil {
			return err
		}
		c.client = remote.Client
		c.stops = append(c.stops, func() { _ = c.client.Close() })
		c.spawn(ctx, "store", remote.Run)
		return c.claimExternal(ctx)
	}
	config := etcd.Config{
		Dir: c.opts.Dir.Path(etcdFolder), Name: c.identity.ServerID, Quota: c.opts.storeQuota,
		Shared: c.identity.Shared, Peer: c.peer(), Others: members,
	}
	if config.PeerCert, config.PeerCA, err = c.peerCertificates(); err != nil {
		return err
	}
	switch c.member, err = etcd.Open(ctx, config); {
	case err == nil:
	case ctx.Err() != nil || errors.Is(err, etcd.ErrRemoved):
		return err
	case len(members) > 0:
		return fmt.Errorf("cannot join the other servers' store: %w, and try again", err)
	default:
		return fmt.Errorf("cannot open the store in %s (%w). If it is damaged: %s", config.Dir, err, repairAdvice(c.opts.Dir, c.identity))
	}
	c.client = c.member.Client
	c.stops = append(c.stops, c.member.Close)
	return nil
}

func (c *ControlPlane) peerCertificates() (cert, ca string, _ error) {
	authority, err := pki.LoadAuthority(c.identity.EtcdCA)
	if err != nil {
		return "", "", err
	}
	template := pki.Server(etcd.PeerName, etcd.PeerName)
	template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
	files, err := c.certificates.issue("etcd-peer", authority, template)
	if err != nil {
		return "", "", err
	}
	ca = c.opts.Dir.Path(certificatesFolder, "etcd-ca.pem")
	return files.Cert, ca, atomicfile.Write(ca, authority.Cert(), 0o600)
}

// claimExternal makes sure that an external store is this cluster's.
func (c *ControlPlane) claimExternal(ctx context.Context) error {
	own := join.Fingerprint(c.identity.CA.Cert)
	claim := c.client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(ownerKey), "=", 0))
	founding := !c.identity.HasStore && !c.identity.Shared
	if founding {
		claim = claim.Then(clientv3.OpPut(ownerKey, own))
	}
	switch result, err := claim.Else(clientv3.OpGet(ownerKey)).Commit(); {
	case err != nil:
		return err
	case result.Succeeded && !founding:
		return errors.New("the etcd at --etcd-servers does not hold this cluster: check the flag, or restore that etcd from its own backup")
	case !result.Succeeded && string(result.Responses[0].GetResponseRange().Kvs[0].Value) != own:
		return errors.New("the etcd at --etcd-servers holds another cluster: to add a server to that, use wherry join --control-plane")
	}
	return nil
}

func (c *ControlPlane) awaitStore(ctx context.Context) error {
	if c.member != nil {
		if err := c.member.Await(ctx); err != nil {
			return err
		}
	}
	// A member that has a vote must never be taken for a learner that can be thrown away.
	if !c.identity.HasStore {
		if err := c.change(func(id *identity) { id.HasStore = true }); err != nil {
			return err
		}
	}
	if c.member == nil {
		return nil
	}
	if err := c.member.Promote(ctx); err != nil {
		return fmt.Errorf("becoming a voting member of the store: %w", err)
	}
	// The server may have to write in order to start.
	c.member.Reclaim(ctx)
	c.spawn(ctx, "store", c.member.Run)
	return nil
}

// beginRotation adds a key for Secrets. Once begun, a rotation has to end before the server starts.
func (c *ControlPlane) beginRotation() error {
	switch {
	case slices.ContainsFunc(c.roster.View().Servers, func(s roster.Server) bool { return s.ID != c.identity.ServerID }):
		return errors.New("the other servers could not read Secrets under a new key: remove them first, or leave --rotate-secrets-key out")
	case c.member != nil && c.member.Full():
		return errors.New("the store is too full to encrypt Secrets anew: start without rotating the key, and delete objects")
	}
	return c.change(func(id *identity) { id.EncryptionKeys = slices.Insert(id.EncryptionKeys, 0, newEncryptionKey()) })
}
