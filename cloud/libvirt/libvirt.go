// Package libvirt makes domains on one hypervisor.
package libvirt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"uuid"

	virt "github.com/digitalocean/go-libvirt"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
)

const prefix = "libvirt:///"

// Config is the section [libvirt].
type Config struct {
	// URI is qemu:///system if empty.
	URI string
	// Pool holds the base images and the machines' volumes. It is default if empty.
	Pool string
	// Emulate does without KVM, and is slow.
	Emulate bool
	// Zone is the label that the hypervisor's nodes get.
	Zone string
}

// A Provider makes a connection for each call.
type Provider struct {
	config Config
	uri    *url.URL
}

// New does not connect yet.
func New(config Config) (*Provider, error) {
	config.Pool = cmp.Or(config.Pool, "default")
	uri, err := url.Parse(cmp.Or(config.URI, "qemu:///system"))
	return &Provider{config: config, uri: uri}, err
}

// with runs calls on a goroutine of their own, since they take no context. Ending the connection releases them.
func with[T any](ctx context.Context, p *Provider, calls func(*virt.Libvirt) (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		conn, err := virt.ConnectToURI(p.uri)
		if err != nil {
			done <- outcome{err: err}
			return
		}
		disconnect := func() { _ = conn.Disconnect() }
		stop := context.AfterFunc(ctx, disconnect)
		value, err := calls(conn)
		if done <- (outcome{value, err}); stop() {
			disconnect()
		}
	}()
	select {
	case result := <-done:
		return result.value, result.err
	case <-ctx.Done():
		return *new(T), ctx.Err()
	}
}

func hasCode(err error, code virt.ErrorNumber) bool {
	failure, ok := errors.AsType[virt.Error](err)
	return ok && failure.Code == uint32(code)
}

// describe gives no address for a domain that is off, or whose network libvirt does not run.
func (p *Provider) describe(conn *virt.Libvirt, domain virt.Domain) cloud.Instance {
	id := uuid.UUID(domain.UUID).String()
	instance := cloud.Instance{ProviderID: prefix + id, SystemUUID: id, Zone: p.config.Zone}
	links, _ := conn.DomainInterfaceAddresses(domain, uint32(virt.DomainInterfaceAddressesSrcLease), 0)
	for _, link := range links {
		for _, address := range link.Addrs {
			instance.AddAddress(corev1.NodeInternalIP, address.Addr)
		}
	}
	return instance
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	id, err := uuid.Parse(strings.TrimPrefix(providerID, prefix))
	if err != nil {
		return cloud.Instance{}, fmt.Errorf("%s: %w", providerID, err)
	}
	return with(ctx, p, func(conn *virt.Libvirt) (cloud.Instance, error) {
		domain, err := conn.DomainLookupByUUID(virt.UUID(id))
		if hasCode(err, virt.ErrNoDomain) {
			err = cloud.ErrGone
		}
		if err != nil {
			return cloud.Instance{}, err
		}
		return p.describe(conn, domain), nil
	})
}

// List implements cloud.Provider.
func (p *Provider) List(ctx context.Context) ([]cloud.Instance, error) {
	return with(ctx, p, func(conn *virt.Libvirt) (instances []cloud.Instance, _ error) {
		domains, _, err := conn.ConnectListAllDomains(1, 0)
		for _, domain := range domains {
			instances = append(instances, p.describe(conn, domain))
		}
		return instances, err
	})
}

// Ensure implements cloud.Maker. The domain has the Machine's UID, and is defined only once its volumes are whole.
func (p *Provider) Ensure(ctx context.Context, m cloud.Machine) (cloud.Instance, error) {
	return with(ctx, p, func(conn *virt.Libvirt) (cloud.Instance, error) {
		domain, err := lookup(conn, m)
		if hasCode(err, virt.ErrNoDomain) {
			domain, err = p.define(conn, m)
		}
		if err != nil {
			return cloud.Instance{}, err
		}
		active, err := conn.DomainIsActive(domain)
		if err == nil && active == 0 {
			if err = conn.DomainSetAutostart(domain, 1); err == nil {
				err = conn.DomainCreate(domain)
			}
		}
		return p.describe(conn, domain), err
	})
}

func lookup(conn *virt.Libvirt, m cloud.Machine) (virt.Domain, error) {
	id, err := uuid.Parse(string(m.UID))
	if err != nil {
		return virt.Domain{}, err
	}
	return conn.DomainLookupByUUID(virt.UUID(id))
}

// Delete implements cloud.Maker.
func (p *Provider) Delete(ctx context.Context, m cloud.Machine) error {
	_, err := with(ctx, p, func(conn *virt.Libvirt) (struct{}, error) {
		if err := undefine(conn, m); err != nil && !hasCode(err, virt.ErrNoDomain) {
			return struct{}{}, err
		}
		return struct{}{}, p.deleteVolumes(conn, m)
	})
	return err
}

func undefine(conn *virt.Libvirt, m cloud.Machine) error {
	domain, err := lookup(conn, m)
	if err != nil {
		return err
	}
	// That is the answer for one that is not running.
	if err := conn.DomainDestroy(domain); err != nil && !hasCode(err, virt.ErrOperationInvalid) {
		return err
	}
	return conn.DomainUndefineFlags(domain, virt.DomainUndefineManagedSave|virt.DomainUndefineSnapshotsMetadata|virt.DomainUndefineNvram)
}
