package azure

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/network/armnetwork/v12"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/cloud"
)

const (
	// user is Flatcar's, and so for sameness that of all images.
	user = "core"
	// This offer needs no plan, and so no terms accepted beforehand.
	flatcarImage = "kinvolk:flatcar-container-linux-corevm-amd64:%s-gen2:latest"
)

func tags(m cloud.Machine) map[string]*string {
	return map[string]*string{"wherry-machine": new(string(m.UID))}
}

// Ensure implements cloud.Maker. A request names what it makes, so a repeated one makes no second.
func (p *Provider) Ensure(ctx context.Context, m cloud.Machine) (cloud.Instance, error) {
	found, err := p.vms.Get(ctx, p.config.ResourceGroup, m.ResourceName(), nil)
	if isMissing(err) {
		return cloud.Instance{}, cmp.Or(p.create(ctx, m), cloud.Pending("Azure to make it"))
	} else if err != nil {
		return cloud.Instance{}, err
	}
	addresses, err := p.addresses(ctx)
	instance := p.describe(&found.VirtualMachine, addresses)
	switch state := ptr.Deref(ptr.Deref(found.Properties, armcompute.VirtualMachineProperties{}).ProvisioningState, ""); state {
	case "Succeeded":
		return instance, err
	case "Failed":
		return instance, fmt.Errorf("%w: see its activity log in Azure", cloud.ErrFailed)
	default:
		return instance, cloud.Pending("Azure to make it")
	}
}

func (p *Provider) create(ctx context.Context, m cloud.Machine) error {
	link, err := p.links.Get(ctx, p.config.ResourceGroup, m.ResourceName(), nil)
	state := ptr.Deref(ptr.Deref(link.Properties, armnetwork.InterfacePropertiesFormat{}).ProvisioningState, "")
	if isMissing(err) || state == armnetwork.ProvisioningStateFailed {
		_, err = p.links.BeginCreateOrUpdate(ctx, p.config.ResourceGroup, m.ResourceName(), armnetwork.Interface{
			Location: &p.config.Location, Tags: tags(m),
			Properties: &armnetwork.InterfacePropertiesFormat{IPConfigurations: []*armnetwork.InterfaceIPConfiguration{{
				Name: new("primary"), Properties: &armnetwork.InterfaceIPConfigurationPropertiesFormat{Subnet: &armnetwork.Subnet{ID: &p.config.Subnet}},
			}}},
		}, nil)
	}
	if err != nil || state != armnetwork.ProvisioningStateSucceeded {
		return err
	}
	userData, err := m.UserData()
	if err != nil {
		return err
	}
	_, err = p.vms.BeginCreateOrUpdate(ctx, p.config.ResourceGroup, m.ResourceName(), p.newVM(m, link.ID, userData),
		&armcompute.VirtualMachinesClientBeginCreateOrUpdateOptions{IfNoneMatch: new("*")})
	return err
}

func (p *Provider) newVM(m cloud.Machine, link *string, userData []byte) armcompute.VirtualMachine {
	spec, urn := m.Spec.Azure, m.Spec.Azure.Image
	if urn == "" {
		urn = fmt.Sprintf(flatcarImage, m.Spec.Flatcar.Channel)
	}
	image := strings.Split(urn, ":")
	ssh := &armcompute.SSHConfiguration{}
	for _, key := range m.Spec.SSHKeys {
		ssh.PublicKeys = append(ssh.PublicKeys, &armcompute.SSHPublicKey{Path: new("/home/" + user + "/.ssh/authorized_keys"), KeyData: &key})
	}
	vm := armcompute.VirtualMachine{Location: &p.config.Location, Tags: tags(m), Properties: &armcompute.VirtualMachineProperties{
		HardwareProfile: &armcompute.HardwareProfile{VMSize: new(armcompute.VirtualMachineSizeTypes(spec.Size))},
		StorageProfile: &armcompute.StorageProfile{
			ImageReference: &armcompute.ImageReference{Publisher: &image[0], Offer: &image[1], SKU: &image[2], Version: &image[3]},
			OSDisk: &armcompute.OSDisk{
				CreateOption: new(armcompute.DiskCreateOptionTypesFromImage), DeleteOption: new(armcompute.DiskDeleteOptionTypesDelete), DiskSizeGB: &spec.DiskGiB,
			},
		},
		OSProfile: &armcompute.OSProfile{
			ComputerName: &m.Name, AdminUsername: new(user), CustomData: new(base64.StdEncoding.EncodeToString(userData)),
			LinuxConfiguration: &armcompute.LinuxConfiguration{DisablePasswordAuthentication: new(true), SSH: ssh},
		},
		NetworkProfile: &armcompute.NetworkProfile{NetworkInterfaces: []*armcompute.NetworkInterfaceReference{{
			ID: link, Properties: &armcompute.NetworkInterfaceReferenceProperties{DeleteOption: new(armcompute.DeleteOptionsDelete)},
		}}},
	}}
	if spec.Zone != "" {
		vm.Zones = []*string{&spec.Zone}
	}
	return vm
}

// Delete implements cloud.Maker. The disk and the network interface go with the machine, if that was ever made.
func (p *Provider) Delete(ctx context.Context, m cloud.Machine) error {
	group, name := p.config.ResourceGroup, m.ResourceName()
	vm, err := p.vms.Get(ctx, group, name, nil)
	if err == nil && (vm.Properties == nil || ptr.Deref(vm.Properties.ProvisioningState, "") != "Deleting") {
		_, err = p.vms.BeginDelete(ctx, group, name, nil)
	}
	if !isMissing(err) {
		return cmp.Or(err, cloud.Pending("Azure to delete it"))
	}
	if _, err = p.links.Get(ctx, group, name, nil); err == nil {
		_, err = p.links.BeginDelete(ctx, group, name, nil)
	}
	if !isMissing(err) {
		return cmp.Or(err, cloud.Pending("Azure to delete its network interface"))
	}
	return nil
}
