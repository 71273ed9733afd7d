package aws

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"wherry.dev/wherry/cloud"
)

const (
	maxUserDataBytes = 16 << 10
	// dataDevice is what Xen instances call the data volume. Others name it after its id.
	dataDevice = "/dev/xvdf"
)

// Ensure implements cloud.Maker.
func (p *Provider) Ensure(ctx context.Context, m cloud.Machine) (cloud.Instance, error) {
	found, err := p.instances(ctx, ownedBy(m))
	if err == nil && len(found) == 0 {
		found, err = p.launch(ctx, m)
	}
	if err != nil {
		return cloud.Instance{}, err
	}
	i := found[0]
	switch i.State.Name {
	case types.InstanceStateNamePending:
		return p.describe(i), cloud.Pending("it to run")
	case types.InstanceStateNameShuttingDown, types.InstanceStateNameTerminated:
		return p.describe(i), cloud.ErrGone
	}
	if m.Spec.AWS.DataVolumeGiB > 0 {
		err = p.attachVolume(ctx, m, i)
	}
	if err == nil && m.Spec.AWS.ReservedIP != "" {
		var address string
		if address, err = p.ensureAddress(ctx, m, *i.InstanceId); err == nil {
			i.PublicIpAddress = &address
		}
	}
	return p.describe(i), err
}

// launch sends the same request each time, as its client token demands.
func (p *Provider) launch(ctx context.Context, m cloud.Machine) ([]types.Instance, error) {
	spec := m.Spec.AWS
	subnets, err := p.ec2.DescribeSubnets(ctx, &ec2.DescribeSubnetsInput{Filters: append(filter("subnet-id", spec.Subnet), filter("vpc-id", p.config.VPC)...)})
	if err != nil {
		return nil, err
	} else if len(subnets.Subnets) == 0 {
		return nil, fmt.Errorf("%s has no %s", p.config.VPC, spec.Subnet)
	}
	images, err := p.ec2.DescribeImages(ctx, &ec2.DescribeImagesInput{ImageIds: []string{spec.Image}})
	if err != nil {
		return nil, err
	} else if len(images.Images) == 0 {
		return nil, fmt.Errorf("%s has no image %s", p.config.Region, spec.Image)
	}
	group, err := p.ensureGroup(ctx, m)
	if err != nil {
		return nil, err
	}
	var dataDisk []string
	if spec.DataVolumeGiB > 0 {
		volume, err := p.ensureVolume(ctx, m, subnets.Subnets[0].AvailabilityZone)
		if err != nil {
			return nil, err
		}
		dataDisk = []string{dataDevice, "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_" + strings.ReplaceAll(volume, "-", "")}
	}
	userData, err := m.UserData(dataDisk...)
	if err != nil {
		return nil, err
	} else if len(userData) > maxUserDataBytes {
		return nil, fmt.Errorf("its user data takes %d bytes, and EC2 allows %d: give it fewer labels or keys", len(userData), maxUserDataBytes)
	}
	launched, err := p.ec2.RunInstances(ctx, &ec2.RunInstancesInput{
		ClientToken: new(string(m.UID)), MinCount: new(int32(1)), MaxCount: new(int32(1)), TagSpecifications: tags(m, types.ResourceTypeInstance),
		ImageId: &spec.Image, InstanceType: types.InstanceType(spec.InstanceType), SubnetId: &spec.Subnet, SecurityGroupIds: []string{group},
		UserData: new(base64.StdEncoding.EncodeToString(userData)),
		BlockDeviceMappings: []types.BlockDeviceMapping{{DeviceName: images.Images[0].RootDeviceName, Ebs: &types.EbsBlockDevice{
			VolumeSize: &spec.DiskGiB, VolumeType: types.VolumeTypeGp3, Encrypted: new(true), DeleteOnTermination: new(true),
		}}},
		// Pods are one hop further, and so cannot read the user data.
		MetadataOptions: &types.InstanceMetadataOptionsRequest{HttpTokens: types.HttpTokensStateRequired, HttpPutResponseHopLimit: new(int32(1))},
	})
	if err != nil {
		return nil, err
	}
	return launched.Instances, nil
}

func (p *Provider) volumes(ctx context.Context, m cloud.Machine) (all []types.Volume, _ error) {
	for pages := ec2.NewDescribeVolumesPaginator(p.ec2, &ec2.DescribeVolumesInput{Filters: ownedBy(m)}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, page.Volumes...)
	}
	return all, nil
}

func (p *Provider) ensureVolume(ctx context.Context, m cloud.Machine, zone *string) (id string, _ error) {
	if found, err := p.volumes(ctx, m); err != nil {
		return "", err
	} else if len(found) > 0 {
		return *found[0].VolumeId, nil
	}
	made, err := p.ec2.CreateVolume(ctx, &ec2.CreateVolumeInput{
		ClientToken: new(string(m.UID)), AvailabilityZone: zone, TagSpecifications: tags(m, types.ResourceTypeVolume),
		Size: &m.Spec.AWS.DataVolumeGiB, VolumeType: types.VolumeTypeGp3, Encrypted: new(true),
	})
	if err != nil {
		return "", err
	}
	return *made.VolumeId, nil
}

// attachVolume does so after the launch, which also keeps the volume when the instance ends.
func (p *Provider) attachVolume(ctx context.Context, m cloud.Machine, i types.Instance) error {
	found, err := p.volumes(ctx, m)
	switch {
	case err != nil:
		return err
	case len(found) == 0 || found[0].State == types.VolumeStateCreating:
		return cloud.Pending("its data volume")
	case slices.ContainsFunc(found[0].Attachments, func(a types.VolumeAttachment) bool { return aws.ToString(a.InstanceId) == *i.InstanceId }):
		return nil
	}
	_, err = p.ec2.AttachVolume(ctx, &ec2.AttachVolumeInput{VolumeId: found[0].VolumeId, InstanceId: i.InstanceId, Device: new(dataDevice)})
	return err
}

// Delete implements cloud.Maker.
func (p *Provider) Delete(ctx context.Context, m cloud.Machine) error {
	// In another account, all would seem to be gone already.
	if _, err := p.vpc(ctx); err != nil {
		return err
	}
	found, err := p.instances(ctx, ownedBy(m))
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(found, func(i types.Instance) bool { return !isTerminated(i) }); i >= 0 {
		_, err := p.ec2.TerminateInstances(ctx, &ec2.TerminateInstancesInput{InstanceIds: []string{*found[i].InstanceId}})
		return cmp.Or(err, cloud.Pending("it to end"))
	}
	volumes, err := p.volumes(ctx, m)
	for _, volume := range volumes {
		if volume.State != types.VolumeStateDeleting && volume.State != types.VolumeStateDeleted {
			_, failure := p.ec2.DeleteVolume(ctx, &ec2.DeleteVolumeInput{VolumeId: volume.VolumeId})
			err = errors.Join(err, unless("NotFound", failure))
		}
	}
	return errors.Join(err, p.releaseAddresses(ctx, m), p.deleteGroup(ctx, m))
}
