package gce

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/internal/jsonapi"
)

type instance struct {
	Name              string             `json:"name"`
	Zone              string             `json:"zone,omitempty"`
	Status            string             `json:"status,omitempty"`
	MachineType       string             `json:"machineType"`
	Labels            map[string]string  `json:"labels"`
	Disks             []disk             `json:"disks"`
	NetworkInterfaces []networkInterface `json:"networkInterfaces"`
	Metadata          struct {
		Items []item `json:"items"`
	} `json:"metadata"`
}

type item struct {
	Key   string `json:"key"`
	Value string `json:"value"`
}

type disk struct {
	Boot             bool `json:"boot"`
	AutoDelete       bool `json:"autoDelete"`
	InitializeParams struct {
		SourceImage string `json:"sourceImage"`
		DiskSizeGb  int32  `json:"diskSizeGb,string"`
	} `json:"initializeParams"`
}

type networkInterface struct {
	Network       string         `json:"network"`
	Subnetwork    string         `json:"subnetwork,omitempty"`
	NetworkIP     string         `json:"networkIP,omitempty"`
	AccessConfigs []accessConfig `json:"accessConfigs,omitempty"`
}

type accessConfig struct {
	Type  string `json:"type"`
	NatIP string `json:"natIP,omitempty"`
}

func (p *Provider) network() string { return p.link("global", "networks", p.config.Network) }

func (p *Provider) inRegion(zone string) bool { return strings.HasPrefix(zone, p.config.Region+"-") }

// instanceLink is empty for an id that is not of this project and region.
func (p *Provider) instanceLink(providerID string) string {
	rest, ours := strings.CutPrefix(providerID, "gce://"+p.config.Project+"/")
	if parts := idPattern.FindStringSubmatch(rest); ours && parts != nil && p.inRegion(parts[1]) {
		return p.link("zones", parts[1], "instances", parts[2])
	}
	return ""
}

// idPattern matches a zone and a name. A node can choose its own id, which must not lead to another resource.
var idPattern = regexp.MustCompile(`^([-a-z0-9]+)/([-a-z0-9]+)$`)

func (p *Provider) describe(i *instance) cloud.Instance {
	zone := path.Base(i.Zone)
	described := cloud.Instance{ProviderID: "gce://" + path.Join(p.config.Project, zone, i.Name), Region: p.config.Region, Zone: zone, Tunnel: true}
	for _, link := range i.NetworkInterfaces {
		if partial(link.Network) == p.network() {
			described.AddAddress(corev1.NodeInternalIP, link.NetworkIP)
		}
		for _, access := range link.AccessConfigs {
			described.AddAddress(corev1.NodeExternalIP, access.NatIP)
		}
	}
	return described
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	link := p.instanceLink(providerID)
	if link == "" {
		return cloud.Instance{}, fmt.Errorf("%s is not an instance of %s in %s", providerID, p.config.Project, p.config.Region)
	}
	found, err := get[instance](ctx, p, link)
	if err != nil || found == nil {
		return cloud.Instance{}, cmp.Or(err, cloud.ErrGone)
	}
	return p.describe(found), nil
}

// List implements cloud.Provider.
func (p *Provider) List(ctx context.Context) (instances []cloud.Instance, err error) {
	err = pages(ctx, p, p.link("aggregated", "instances"), func(zones map[string]struct{ Instances []*instance }) {
		for _, zone := range zones {
			for _, i := range zone.Instances {
				if p.inRegion(path.Base(i.Zone)) {
					instances = append(instances, p.describe(i))
				}
			}
		}
	})
	return instances, err
}

func (p *Provider) machineLink(m cloud.Machine) string {
	return p.link("zones", m.Spec.GCE.Zone, "instances", m.ResourceName())
}

// Ensure implements cloud.Maker.
func (p *Provider) Ensure(ctx context.Context, m cloud.Machine) (cloud.Instance, error) {
	if !p.inRegion(m.Spec.GCE.Zone) {
		return cloud.Instance{}, fmt.Errorf("the zone %s is not in %s", m.Spec.GCE.Zone, p.config.Region)
	}
	switch found, err := get[instance](ctx, p, p.machineLink(m)); {
	case err != nil:
		return cloud.Instance{}, err
	case found == nil:
		return cloud.Instance{}, cmp.Or(p.insert(ctx, m), cloud.Pending("it to run"))
	case found.Status == "PROVISIONING" || found.Status == "STAGING":
		// One that cannot be started vanishes again, and has then never existed.
		return cloud.Instance{}, cloud.Pending("it to run")
	default:
		return p.describe(found), nil
	}
}

func (p *Provider) insert(ctx context.Context, m cloud.Machine) error {
	userData, err := m.UserData()
	if err != nil {
		return err
	}
	spec, link, boot := m.Spec.GCE, networkInterface{Network: p.network()}, disk{Boot: true, AutoDelete: true}
	boot.InitializeParams.SourceImage, boot.InitializeParams.DiskSizeGb = spec.Image, spec.DiskGiB
	if p.config.Subnetwork != "" {
		link.Subnetwork = p.regional("subnetworks", p.config.Subnetwork)
	}
	if spec.PublicIP {
		link.AccessConfigs = []accessConfig{{Type: "ONE_TO_ONE_NAT"}}
	}
	// It gets no service account, so pods that reach the metadata server find no credentials there.
	wanted := instance{
		Name: m.ResourceName(), MachineType: path.Join("zones", spec.Zone, "machineTypes", spec.MachineType),
		Labels: map[string]string{"wherry-machine": string(m.UID)}, Disks: []disk{boot}, NetworkInterfaces: []networkInterface{link},
	}
	wanted.Metadata.Items = []item{{"user-data", string(userData)}}
	return p.change(ctx, http.MethodPost, path.Dir(p.machineLink(m)), wanted)
}

// Delete implements cloud.Maker.
func (p *Provider) Delete(ctx context.Context, m cloud.Machine) error {
	found, err := get[instance](ctx, p, p.machineLink(m))
	if jsonapi.Is(err, http.StatusBadRequest) || jsonapi.Is(err, http.StatusNotFound) {
		// There may be no such zone. Then the project's list works, and lacks the instance.
		id := "gce://" + path.Join(p.config.Project, m.Spec.GCE.Zone, m.ResourceName())
		if all, err := p.List(ctx); err == nil && !slices.ContainsFunc(all, func(i cloud.Instance) bool { return i.ProviderID == id }) {
			return nil
		}
	}
	if err != nil || found == nil {
		return err
	}
	return p.change(ctx, http.MethodDelete, p.machineLink(m), nil)
}
