// Package azure makes virtual machines in one resource group.
package azure

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/network/armnetwork/v12"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/cloud"
)

const prefix = "azure://"

// Config is the section [azure].
type Config struct {
	Subscription string
	// Location is like westus, or West US.
	Location      string
	ResourceGroup string `gcfg:"resource-group"`
	// Subnet is VIRTUAL-NETWORK/SUBNET in the resource group, or the whole id of one elsewhere.
	Subnet string
	// Without a secret, the host's managed identity is used.
	TenantID     string `gcfg:"tenant-id"`
	ClientID     string `gcfg:"client-id"`
	ClientSecret string `gcfg:"client-secret"`
}

// Credential does not connect yet.
func (c Config) Credential() (azcore.TokenCredential, error) {
	if c.ClientSecret != "" {
		return azidentity.NewClientSecretCredential(c.TenantID, c.ClientID, c.ClientSecret, nil)
	}
	if c.TenantID != "" {
		return nil, errors.New("tenant-id needs client-secret: leave both out to use a managed identity")
	}
	options := &azidentity.ManagedIdentityCredentialOptions{}
	if c.ClientID != "" {
		options.ID = azidentity.ClientID(c.ClientID)
	}
	return azidentity.NewManagedIdentityCredential(options)
}

// A Provider never waits for one of Azure's long operations: a later call finds their state in the resources.
type Provider struct {
	config Config
	vms    *armcompute.VirtualMachinesClient
	links  *armnetwork.InterfacesClient
}

// New does not connect yet. options may be nil.
func New(config Config, credential azcore.TokenCredential, options *arm.ClientOptions) (*Provider, error) {
	network, subnet, found := strings.Cut(config.Subnet, "/")
	if config.Subscription == "" || config.Location == "" || config.ResourceGroup == "" || !found {
		return nil, errors.New("subscription, location, resource-group and subnet are needed, the last as VIRTUAL-NETWORK/SUBNET")
	}
	config.Location = strings.ToLower(strings.Join(strings.Fields(config.Location), ""))
	if network != "" {
		config.Subnet = config.id("Microsoft.Network/virtualNetworks/" + network + "/subnets/" + subnet)
	}
	vms, vmsErr := armcompute.NewVirtualMachinesClient(config.Subscription, credential, options)
	links, linksErr := armnetwork.NewInterfacesClient(config.Subscription, credential, options)
	return &Provider{config: config, vms: vms, links: links}, errors.Join(vmsErr, linksErr)
}

func (c Config) id(resource string) string {
	return fmt.Sprintf("/subscriptions/%s/resourceGroups/%s/providers/%s", c.Subscription, strings.ToLower(c.ResourceGroup), resource)
}

func (p *Provider) providerID(name string) string {
	return prefix + p.config.id("Microsoft.Compute/virtualMachines/"+name)
}

// isMissing is false for a missing subscription or resource group, which is likelier a wrong config. The
// resource manager has one code for it, and the services behind that, which answer just after a deletion, another.
func isMissing(err error) bool {
	refusal, ok := errors.AsType[*azcore.ResponseError](err)
	return ok && refusal.StatusCode == http.StatusNotFound && (refusal.ErrorCode == "ResourceNotFound" || refusal.ErrorCode == "NotFound")
}

// addresses returns the private ones of each machine, by its id in lower case.
func (p *Provider) addresses(ctx context.Context) (map[string][]string, error) {
	addresses := map[string][]string{}
	for pages := p.links.NewListPager(p.config.ResourceGroup, nil); pages.More(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, link := range page.Value {
			if link.Properties == nil || link.Properties.VirtualMachine == nil {
				continue
			}
			id := strings.ToLower(ptr.Deref(link.Properties.VirtualMachine.ID, ""))
			for _, config := range link.Properties.IPConfigurations {
				if config.Properties != nil {
					addresses[id] = append(addresses[id], ptr.Deref(config.Properties.PrivateIPAddress, ""))
				}
			}
		}
	}
	return addresses, nil
}

func (p *Provider) describe(vm *armcompute.VirtualMachine, addresses map[string][]string) cloud.Instance {
	instance := cloud.Instance{ProviderID: p.providerID(*vm.Name), Region: ptr.Deref(vm.Location, ""), Tunnel: true}
	if len(vm.Zones) > 0 {
		instance.Zone = instance.Region + "-" + *vm.Zones[0]
	}
	for _, address := range addresses[strings.ToLower(ptr.Deref(vm.ID, ""))] {
		instance.AddAddress(corev1.NodeInternalIP, address)
	}
	return instance
}

// List implements cloud.Provider.
func (p *Provider) List(ctx context.Context) (instances []cloud.Instance, _ error) {
	addresses, err := p.addresses(ctx)
	if err != nil {
		return nil, err
	}
	for pages := p.vms.NewListPager(p.config.ResourceGroup, nil); pages.More(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, vm := range page.Value {
			instances = append(instances, p.describe(vm, addresses))
		}
	}
	return instances, nil
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	name := path.Base(providerID)
	if !strings.EqualFold(providerID, p.providerID(name)) {
		return cloud.Instance{}, fmt.Errorf("%s is not in the resource group %s", providerID, p.config.ResourceGroup)
	}
	found, err := p.vms.Get(ctx, p.config.ResourceGroup, name, nil)
	if isMissing(err) {
		return cloud.Instance{}, cloud.ErrGone
	} else if err != nil {
		return cloud.Instance{}, err
	}
	addresses, err := p.addresses(ctx)
	return p.describe(&found.VirtualMachine, addresses), err
}
