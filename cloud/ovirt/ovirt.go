// Package ovirt makes virtual machines from templates, over version 4 of oVirt's REST API.
package ovirt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"uuid"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/internal/jsonapi"
)

const (
	prefix = "ovirt://"
	// withAddresses has the engine include what each machine's guest agent reports.
	withAddresses = "follow=reported_devices"
	pageSize      = 100
)

// Config is the section [ovirt].
type Config struct {
	// URL is like https://engine.example.com/ovirt-engine.
	URL      string
	Username string
	Password string
	CAFile   string `gcfg:"ca-file"`
}

// A Provider talks to one engine.
type Provider struct {
	config Config
	client *http.Client

	mu    sync.Mutex
	token string
}

// New does not connect yet.
func New(config Config) (*Provider, error) {
	if config.URL == "" || config.Username == "" {
		return nil, errors.New("url and username are needed")
	}
	config.URL = strings.TrimSuffix(strings.TrimSuffix(config.URL, "/"), "/api")
	client, err := jsonapi.NewClient(config.CAFile)
	return &Provider{config: config, client: client}, err
}

type vm struct {
	ID, Name, Status string
	Devices          struct {
		Device []struct {
			IPs struct{ IP []struct{ Address string } }
			// Name is the guest's for the link.
			Name string
		} `json:"reported_device"`
	} `json:"reported_devices"`
}

func (v vm) instance() cloud.Instance {
	instance := cloud.Instance{ProviderID: prefix + v.ID, SystemUUID: v.ID}
	for _, device := range v.Devices.Device {
		// Every host has the same addresses on Docker's links.
		if strings.HasPrefix(device.Name, "e") {
			for _, ip := range device.IPs.IP {
				instance.AddAddress(corev1.NodeInternalIP, ip.Address)
			}
		}
	}
	return instance
}

func (p *Provider) search(ctx context.Context, query string) ([]vm, error) {
	var answer struct{ VM []vm }
	err := p.call(ctx, http.MethodGet, fmt.Sprintf("/vms?%s&max=%d&search=%s", withAddresses, pageSize, url.QueryEscape(query)), nil, &answer)
	return answer.VM, err
}

// List implements cloud.Provider. Pages can skip a machine, which is why Get does not use them.
func (p *Provider) List(ctx context.Context) ([]cloud.Instance, error) {
	byID := map[string]cloud.Instance{}
	for page := 1; ; page++ {
		vms, err := p.search(ctx, fmt.Sprint("sortby name page ", page))
		if err != nil {
			return nil, err
		}
		for _, v := range vms {
			byID[v.ID] = v.instance()
		}
		if len(vms) < pageSize {
			return slices.Collect(maps.Values(byID)), nil
		}
	}
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	id, err := uuid.Parse(strings.TrimLeft(strings.TrimPrefix(providerID, prefix), "/"))
	if err != nil {
		return cloud.Instance{}, fmt.Errorf("%s: %w", providerID, err)
	}
	var v vm
	if err = p.call(ctx, http.MethodGet, "/vms/"+id.String()+"?"+withAddresses, nil, &v); jsonapi.Is(err, http.StatusNotFound) {
		// An engine that is starting, or a proxy, answers that to everything.
		if _, err = p.search(ctx, "name=none"); err == nil {
			err = cloud.ErrGone
		}
	}
	return v.instance(), err
}

// find returns the zero vm if a machine has none. Names are unique, which keeps a repeated request from making two.
func (p *Provider) find(ctx context.Context, m cloud.Machine) (vm, error) {
	vms, err := p.search(ctx, "name="+m.ResourceName())
	if i := slices.IndexFunc(vms, func(v vm) bool { return v.Name == m.ResourceName() }); i >= 0 {
		return vms[i], err
	}
	return vm{}, err
}

// Ensure implements cloud.Maker.
func (p *Provider) Ensure(ctx context.Context, m cloud.Machine) (cloud.Instance, error) {
	v, err := p.find(ctx, m)
	if err == nil && v.ID == "" {
		err = p.call(ctx, http.MethodPost, "/vms", newVM(m), &v)
	}
	switch {
	case err != nil:
		return cloud.Instance{}, err
	case v.Status == "image_locked":
		return v.instance(), cloud.Pending("its disks")
	case v.Status != "down":
		return v.instance(), nil
	}
	userData, err := m.UserData()
	if err != nil {
		return v.instance(), err
	}
	if m.Spec.Flatcar == nil {
		// The engine's own keys, which come first, let SSH take passwords.
		userData = append(userData, "\nssh_pwauth: false\n"...)
	}
	var start struct {
		CloudInit bool `json:"use_cloud_init,omitempty"`
		Ignition  bool `json:"use_ignition,omitempty"`
		VM        struct {
			Initialization struct {
				Script string `json:"custom_script"`
			} `json:"initialization"`
		} `json:"vm"`
	}
	start.CloudInit, start.Ignition, start.VM.Initialization.Script = m.Spec.Flatcar == nil, m.Spec.Flatcar != nil, string(userData)
	return v.instance(), unlessLocked(p.call(ctx, http.MethodPost, "/vms/"+v.ID+"/start", start, nil))
}

type named struct {
	Name string `json:"name"`
}

type creation struct {
	named
	Description string `json:"description"`
	Cluster     named  `json:"cluster"`
	Template    named  `json:"template"`
	Memory      int64  `json:"memory"`
	// The template's limits may not allow the size.
	MemoryPolicy struct {
		Guaranteed int64 `json:"guaranteed"`
		Max        int64 `json:"max"`
	} `json:"memory_policy"`
	CPU struct {
		Topology struct {
			Sockets int32 `json:"sockets"`
			Cores   int32 `json:"cores"`
			Threads int32 `json:"threads"`
		} `json:"topology"`
	} `json:"cpu"`
}

func newVM(m cloud.Machine) creation {
	spec := m.Spec.OVirt
	c := creation{
		named: named{m.ResourceName()}, Description: "Wherry's machine " + string(m.UID),
		Cluster: named{spec.Cluster}, Template: named{spec.Template}, Memory: int64(spec.MemoryMiB) << 20,
	}
	c.MemoryPolicy.Guaranteed, c.MemoryPolicy.Max = c.Memory, c.Memory
	c.CPU.Topology.Sockets, c.CPU.Topology.Cores, c.CPU.Topology.Threads = spec.CPUs, 1, 1
	return c
}

// unlessLocked keeps the engine's reason, since it gives the same status to refusals that last.
func unlessLocked(err error) error {
	if jsonapi.Is(err, http.StatusConflict) {
		return cloud.Pending("the engine: " + err.Error())
	}
	return err
}

// Delete implements cloud.Maker. The disks go with the machine.
func (p *Provider) Delete(ctx context.Context, m cloud.Machine) error {
	switch v, err := p.find(ctx, m); {
	case err != nil || v.ID == "":
		return err
	case v.Status == "image_locked":
		return cloud.Pending("its disks")
	case v.Status == "down":
		return cmp.Or(unlessLocked(p.call(ctx, http.MethodDelete, "/vms/"+v.ID, nil, nil)), cloud.Pending("its removal"))
	default:
		return cmp.Or(unlessLocked(p.call(ctx, http.MethodPost, "/vms/"+v.ID+"/stop", struct{}{}, nil)), cloud.Pending("it to stop"))
	}
}
