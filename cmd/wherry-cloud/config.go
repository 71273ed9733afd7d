package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"gopkg.in/gcfg.v1"
	"gopkg.in/warnings.v0"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/aws"
	"wherry.dev/wherry/cloud/azure"
	"wherry.dev/wherry/cloud/gce"
	"wherry.dev/wherry/cloud/libvirt"
	"wherry.dev/wherry/cloud/mesos"
	"wherry.dev/wherry/cloud/ovirt"
)

// maxBytes is far more than any real cloud config, and keeps a wrong path from being read whole.
const maxBytes = 1 << 20

// config is the cloud config. A provider is in use if its section sets a key.
type config struct {
	Libvirt libvirt.Config
	AWS     aws.Config
	Azure   azure.Config
	GCE     gce.Config
	OVirt   ovirt.Config
	Mesos   mesos.Config
}

func readConfig(r io.Reader) (c config, err error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxBytes+1))
	if err != nil {
		return c, err
	} else if len(text) > maxBytes {
		return c, fmt.Errorf("it is larger than %d bytes", maxBytes)
	}
	err = gcfg.ReadStringInto(&c, string(text))
	if list, ok := errors.AsType[warnings.List](err); ok && list.Fatal == nil {
		// The library would only warn of what it does not know.
		err = fmt.Errorf("it has an unknown section or key: %w", list.Warnings[0])
	}
	return c, err
}

func loadProviders(ctx context.Context, path string) (cloud.Providers, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	c, err := readConfig(file)
	if err != nil {
		return nil, err
	}
	providers := cloud.Providers{}
	err = errors.Join(
		add(providers, "libvirt", c.Libvirt, libvirt.New),
		add(providers, "aws", c.AWS, func(c aws.Config) (*aws.Provider, error) { return aws.New(ctx, c) }),
		add(providers, "azure", c.Azure, newAzure),
		add(providers, "gce", c.GCE, func(c gce.Config) (*gce.Provider, error) { return gce.New(ctx, c) }),
		add(providers, "ovirt", c.OVirt, ovirt.New),
		add(providers, "mesos", c.Mesos, mesos.New),
	)
	if err == nil && len(providers) == 0 {
		err = errors.New("it sets no key of [libvirt], [aws], [azure], [gce], [ovirt] or [mesos]")
	}
	return providers, err
}

func add[C any, P cloud.Provider](providers cloud.Providers, name string, section C, open func(C) (P, error)) error {
	if reflect.ValueOf(section).IsZero() {
		return nil
	}
	provider, err := open(section)
	if err != nil {
		return fmt.Errorf("[%s]: %w", name, err)
	}
	providers[name] = provider
	return nil
}

func newAzure(c azure.Config) (*azure.Provider, error) {
	credential, err := c.Credential()
	if err != nil {
		return nil, err
	}
	return azure.New(c, credential, nil)
}
