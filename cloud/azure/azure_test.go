package azure

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	azfake "github.com/Azure/azure-sdk-for-go/sdk/azcore/fake"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	compute "github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	computefake "github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9/fake"
	network "github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/network/armnetwork/v12"
	networkfake "github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/network/armnetwork/v12/fake"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
)

// group is the state behind the SDK's fake servers. An operation ends after its resource has been read once.
type group struct {
	cloudtest.Faults
	vms   map[string]*compute.VirtualMachine
	links map[string]*network.Interface
	// disks are those that their machines have left behind.
	disks int
}

// Azure answers with the resource group's name in another case.
const ids = "/subscriptions/s/resourceGroups/GROUP/providers/"

func (g *group) removeVM(name string) {
	vm := g.vms[name]
	delete(g.vms, name)
	if ptr.Deref(vm.Properties.StorageProfile.OSDisk.DeleteOption, "") != compute.DiskDeleteOptionTypesDelete {
		g.disks++
	}
	if g.links[name].Properties.VirtualMachine = nil; ptr.Deref(vm.Properties.NetworkProfile.NetworkInterfaces[0].Properties.DeleteOption, "") == compute.DeleteOptionsDelete {
		delete(g.links, name)
	}
}

func missing(resourceGroup, code string) (e azfake.ErrorResponder) {
	if e.SetResponseError(http.StatusNotFound, code); resourceGroup != "Group" {
		e.SetResponseError(http.StatusNotFound, "ResourceGroupNotFound")
	}
	return e
}

func accepted[T any]() (r azfake.PollerResponder[T], e azfake.ErrorResponder) {
	r.SetTerminalResponse(http.StatusOK, *new(T), nil)
	return r, e
}

func (g *group) computeServer() *computefake.VirtualMachinesServer {
	return &computefake.VirtualMachinesServer{
		Get: func(_ context.Context, resourceGroup, name string, _ *compute.VirtualMachinesClientGetOptions) (r azfake.Responder[compute.VirtualMachinesClientGetResponse], e azfake.ErrorResponder) {
			vm := g.vms[name]
			if vm == nil || resourceGroup != "Group" {
				return r, missing(resourceGroup, "ResourceNotFound")
			}
			shown := *vm
			shown.Properties = new(*vm.Properties)
			r.SetResponse(http.StatusOK, compute.VirtualMachinesClientGetResponse{VirtualMachine: shown}, nil)
			if vm.Properties.ProvisioningState = new("Succeeded"); *shown.Properties.ProvisioningState == "Deleting" {
				g.removeVM(name)
			}
			return r, e
		},
		BeginCreateOrUpdate: func(_ context.Context, _, name string, vm compute.VirtualMachine, options *compute.VirtualMachinesClientBeginCreateOrUpdateOptions) (r azfake.PollerResponder[compute.VirtualMachinesClientCreateOrUpdateResponse], e azfake.ErrorResponder) {
			link := g.links[path.Base(*vm.Properties.NetworkProfile.NetworkInterfaces[0].ID)]
			if *vm.Location != "westus" || link == nil || *link.Properties.ProvisioningState != network.ProvisioningStateSucceeded || g.vms[name] != nil || options == nil {
				e.SetResponseError(http.StatusBadRequest, "InvalidParameter")
				return r, e
			}
			vm.Name, vm.ID, vm.Properties.ProvisioningState = &name, new(ids+"Microsoft.Compute/virtualMachines/"+name), new("Creating")
			g.vms[name], link.Properties.VirtualMachine = &vm, &network.SubResource{ID: new(strings.ToLower(*vm.ID))}
			return accepted[compute.VirtualMachinesClientCreateOrUpdateResponse]()
		},
		BeginDelete: func(_ context.Context, _, name string, _ *compute.VirtualMachinesClientBeginDeleteOptions) (azfake.PollerResponder[compute.VirtualMachinesClientDeleteResponse], azfake.ErrorResponder) {
			g.vms[name].Properties.ProvisioningState = new("Deleting")
			return accepted[compute.VirtualMachinesClientDeleteResponse]()
		},
		NewListPager: func(string, *compute.VirtualMachinesClientListOptions) (r azfake.PagerResponder[compute.VirtualMachinesClientListResponse]) {
			var page compute.VirtualMachinesClientListResponse
			r.AddPage(http.StatusOK, page, nil)
			page.Value = slices.Collect(maps.Values(g.vms))
			r.AddPage(http.StatusOK, page, nil)
			return r
		},
	}
}

func (g *group) networkServer() *networkfake.InterfacesServer {
	return &networkfake.InterfacesServer{
		Get: func(_ context.Context, resourceGroup, name string, _ *network.InterfacesClientGetOptions) (r azfake.Responder[network.InterfacesClientGetResponse], e azfake.ErrorResponder) {
			link := g.links[name]
			if link == nil {
				return r, missing(resourceGroup, "NotFound")
			}
			shown := *link
			shown.Properties = new(*link.Properties)
			r.SetResponse(http.StatusOK, network.InterfacesClientGetResponse{Interface: shown}, nil)
			link.Properties.ProvisioningState = new(network.ProvisioningStateSucceeded)
			return r, e
		},
		BeginCreateOrUpdate: func(_ context.Context, _, name string, link network.Interface, _ *network.InterfacesClientBeginCreateOrUpdateOptions) (azfake.PollerResponder[network.InterfacesClientCreateOrUpdateResponse], azfake.ErrorResponder) {
			link.ID, link.Properties.ProvisioningState = new(ids+"Microsoft.Network/networkInterfaces/"+name), new(network.ProvisioningStateUpdating)
			g.links[name], link.Properties.IPConfigurations[0].Properties.PrivateIPAddress = &link, new("10.0.0.4")
			return accepted[network.InterfacesClientCreateOrUpdateResponse]()
		},
		BeginDelete: func(_ context.Context, _, name string, _ *network.InterfacesClientBeginDeleteOptions) (r azfake.PollerResponder[network.InterfacesClientDeleteResponse], e azfake.ErrorResponder) {
			if g.links[name].Properties.VirtualMachine != nil {
				e.SetResponseError(http.StatusBadRequest, "NicInUse")
				return r, e
			}
			delete(g.links, name)
			return accepted[network.InterfacesClientDeleteResponse]()
		},
		NewListPager: func(string, *network.InterfacesClientListOptions) (r azfake.PagerResponder[network.InterfacesClientListResponse]) {
			var page network.InterfacesClientListResponse
			page.Value = slices.Collect(maps.Values(g.links))
			r.AddPage(http.StatusOK, page, nil)
			return r
		},
	}
}

// transport reaches the fakes in this process, and nothing else.
type transport struct {
	*group
	compute, network policy.Transporter
}

func (t transport) Do(request *http.Request) (response *http.Response, err error) {
	server := t.network
	if strings.Contains(request.URL.Path, "Microsoft.Compute") {
		server = t.compute
	}
	switch status := t.Call(func() { response, err = server.Do(request) }); status { //nolint:bodyclose // The SDK does.
	case 0:
		return response, err
	case cloudtest.Lost:
		return nil, io.ErrUnexpectedEOF
	default:
		return &http.Response{StatusCode: status, Request: request, Body: http.NoBody}, nil
	}
}

func (g *group) provider(t *testing.T, resourceGroup string) *Provider {
	p, err := New(Config{Subscription: "s", Location: "West US", ResourceGroup: resourceGroup, Subnet: "net/sub"}, &azfake.TokenCredential{}, &arm.ClientOptions{
		ClientOptions: policy.ClientOptions{Retry: policy.RetryOptions{MaxRetries: -1}, Transport: transport{
			g, computefake.NewVirtualMachinesServerTransport(g.computeServer()), networkfake.NewInterfacesServerTransport(g.networkServer()),
		}},
	})
	cloudtest.Must(t, err)
	return p
}

func newGroup() *group {
	return &group{vms: map[string]*compute.VirtualMachine{}, links: map[string]*network.Interface{}}
}

var spec = v1alpha1.MachineSpec{Azure: &v1alpha1.AzureMachine{Size: "Standard_B2s", Zone: "2"}, Flatcar: &v1alpha1.Flatcar{Channel: "beta"}, SSHKeys: []string{"key"}}

func TestContract(t *testing.T) {
	g := newGroup()
	cloudtest.Contract(t, cloudtest.Peer{
		Faults: &g.Faults, Spec: spec, New: func() cloud.Provider { return g.provider(t, "Group") },
		Stop: func(id string) {
			g.vms[path.Base(id)].Properties.InstanceView = &compute.VirtualMachineInstanceView{Statuses: []*compute.InstanceViewStatus{{Code: new("PowerState/deallocated")}}}
		},
		Remove: func(id string) { g.removeVM(path.Base(id)) },
		Resources: func() []string {
			return strings.Fields(strings.Repeat("vm ", len(g.vms)) + strings.Repeat("link ", len(g.links)) + strings.Repeat("disk ", g.disks))
		},
	})
}

func TestAMachineIsMadeAsItsSpecSays(t *testing.T) {
	g, m := newGroup(), cloudtest.Machine(spec)
	instance, err := cloudtest.Ensure(t.Context(), g.provider(t, "Group"), m)
	cloudtest.Must(t, err)
	vm := g.vms[m.ResourceName()].Properties
	userData, _ := base64.StdEncoding.DecodeString(*vm.OSProfile.CustomData)
	got := fmt.Sprintln(instance.ProviderID, instance.Zone, instance.Addresses, *vm.StorageProfile.ImageReference.SKU, strings.HasPrefix(string(userData), cloudtest.UserData),
		*g.links[m.ResourceName()].Properties.IPConfigurations[0].Properties.Subnet.ID)
	const group = "/subscriptions/s/resourceGroups/group/providers/"
	if want := fmt.Sprintln("azure://"+group+"Microsoft.Compute/virtualMachines/"+m.ResourceName(), "westus-2 [{InternalIP 10.0.0.4}] beta-gen2 true",
		group+"Microsoft.Network/virtualNetworks/net/subnets/sub"); got != want {
		t.Errorf("got  %swant %s", got, want)
	}
	vm.ProvisioningState = new("Failed")
	if _, err := g.provider(t, "Group").Ensure(t.Context(), m); !errors.Is(err, cloud.ErrFailed) {
		t.Errorf("one that Azure gave up on: got %v", err)
	}
	mistyped := g.provider(t, "Grope")
	for _, id := range []string{instance.ProviderID, mistyped.providerID(m.ResourceName())} {
		if _, err := mistyped.Get(t.Context(), id); err == nil || errors.Is(err, cloud.ErrGone) {
			t.Errorf("%s, with a wrong resource group: got %v", id, err)
		}
	}
}
