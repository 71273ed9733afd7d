package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/apiserver/bootstrap"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/datadir"
	"wherry.dev/wherry/internal/pki"
)

func (c *ControlPlane) startServer(ctx context.Context) error {
	opts, err := c.serverOptions()
	if err != nil {
		return err
	}
	// The server keeps this context for fetching the keys of OIDC issuers.
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	c.stops = append(c.stops, end)
	if c.server, err = apiserver.New(lifetime, opts); err != nil {
		return err
	}
	// An older key is left by a rotation: this one, or one that a crash cut short.
	if len(c.identity.EncryptionKeys) > 1 {
		if err := c.server.Reencrypt(ctx); err != nil {
			return fmt.Errorf("encrypting Secrets with the new key: %w", err)
		}
		if err := c.change(func(id *identity) { id.EncryptionKeys = id.EncryptionKeys[:1] }); err != nil {
			return err
		}
	}
	if err := c.settle(ctx); err != nil && !store.IsFull(err) {
		return err
	}
	c.spawn(ctx, "API server", c.server.Run)
	select {
	case <-c.server.Ready():
		return nil
	case err := <-c.failed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// settle brings what the store says of this host up to date.
func (c *ControlPlane) settle(ctx context.Context) error {
	id, name := c.identity, c.opts.NodeName
	if c.opts.Agent {
		if err := c.server.Settle(ctx, bootstrap.Host{Node: name, FormerNode: id.Node, Volumes: c.opts.Dir.Path(datadir.VolumesFolder)}); err != nil {
			return err
		}
	} else if id.Node != "" {
		// The Node and its pods wait for a start with an agent.
		return nil
	}
	if id.Node == name && !id.Restored {
		return nil
	}
	return c.change(func(id *identity) { id.Node, id.Restored = name, false })
}

func (c *ControlPlane) serverOptions() (apiserver.Options, error) {
	id := c.identity
	opts := apiserver.Options{
		Etcd: c.client, ID: id.ServerID, Network: id.Network, Servers: servers{c},
		Listener: c.opts.Listener, Address: c.opts.Address, LocalURL: c.url, Authority: c.ca,
		CA: id.CA.Cert, FrontProxy: bootstrap.FrontProxy{CA: id.FrontProxyCA.Cert, User: frontProxyUser},
		TokenKey: id.TokenKey, EncryptionKeys: id.EncryptionKeys,
		AuthenticationConfig: c.opts.AuthenticationConfig, AuditPolicy: c.opts.AuditPolicy, AuditLog: c.opts.AuditLog,
	}
	if c.member != nil {
		opts.StoreDir = c.opts.Dir.Path(etcdFolder)
	}
	frontProxyCA, err := pki.LoadAuthority(id.FrontProxyCA)
	if err != nil {
		return opts, err
	}
	names := append([]string{
		"localhost", "127.0.0.1", localAddress(c.opts.Listener).Addr().String(), c.opts.Address.String(), id.Network.APIAddr().String(),
		cluster.APIService, "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + id.Network.Domain,
	}, c.opts.Names...)
	if host, _, err := net.SplitHostPort(c.opts.Reserved); err == nil {
		names, opts.Addresses = append(names, host), []string{c.opts.Reserved}
	}
	var errs [3]error
	opts.Serving, errs[0] = c.certificates.issue("server", c.ca, pki.Server("wherry", names...))
	opts.AgentClient, errs[1] = c.certificates.issue("agent-client", c.ca, pki.Client(cluster.APIServerUser))
	opts.FrontProxyClient, errs[2] = c.certificates.issue("front-proxy-client", frontProxyCA, pki.Client(frontProxyUser))
	return opts, errors.Join(errs[:]...)
}

// localAddress is where this host reaches a listener.
func localAddress(listener net.Listener) netip.AddrPort {
	bound := listener.Addr().(*net.TCPAddr).AddrPort()
	if addr := bound.Addr().Unmap(); !addr.IsUnspecified() {
		return netip.AddrPortFrom(addr, bound.Port())
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), bound.Port())
}

func localURL(listener net.Listener) string { return "https://" + localAddress(listener).String() }
