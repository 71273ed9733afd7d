package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/internal/cluster"
)

func (p *Provider) groups(ctx context.Context, m cloud.Machine) (all []types.SecurityGroup, _ error) {
	input := &ec2.DescribeSecurityGroupsInput{Filters: append(filter("group-name", m.ResourceName()), filter("vpc-id", p.config.VPC)...)}
	for pages := ec2.NewDescribeSecurityGroupsPaginator(p.ec2, input); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, page.SecurityGroups...)
	}
	return all, nil
}

// ensureGroup gives each machine a security group of its own, which so has one owner and goes with it.
func (p *Provider) ensureGroup(ctx context.Context, m cloud.Machine) (string, error) {
	found, err := p.groups(ctx, m)
	if err != nil {
		return "", err
	}
	if len(found) == 0 {
		made, err := p.ec2.CreateSecurityGroup(ctx, &ec2.CreateSecurityGroupInput{
			GroupName: new(m.ResourceName()), Description: new("A machine of Wherry"), VpcId: &p.config.VPC, TagSpecifications: tags(m, types.ResourceTypeSecurityGroup),
		})
		if err != nil {
			return "", err
		}
		found = []types.SecurityGroup{{GroupId: made.GroupId}}
	}
	if len(found[0].IpPermissions) > 0 {
		return *found[0].GroupId, nil
	}
	vpc, err := p.vpc(ctx)
	if err != nil {
		return "", err
	}
	_, err = p.ec2.AuthorizeSecurityGroupIngress(ctx, &ec2.AuthorizeSecurityGroupIngressInput{GroupId: found[0].GroupId, IpPermissions: permissions(vpc, m.Spec.AWS.AllowedRanges)})
	return *found[0].GroupId, unless("Duplicate", err)
}

// ipRanges drops repeats, also in another spelling, since EC2 refuses a whole request for one.
func ipRanges(texts []string) (ranges []types.IpRange) {
	var prefixes []netip.Prefix
	for _, text := range texts {
		if prefix, err := netip.ParsePrefix(text); err == nil && !slices.Contains(prefixes, prefix.Masked()) {
			prefixes, ranges = append(prefixes, prefix.Masked()), append(ranges, types.IpRange{CidrIp: new(prefix.Masked().String())})
		}
	}
	return ranges
}

func permissions(vpc types.Vpc, allowed []string) []types.IpPermission {
	own := []string{aws.ToString(vpc.CidrBlock)}
	for _, block := range vpc.CidrBlockAssociationSet {
		if block.CidrBlockState != nil && block.CidrBlockState.State == types.VpcCidrBlockStateCodeAssociated {
			own = append(own, aws.ToString(block.CidrBlock))
		}
	}
	all := []types.IpPermission{{IpProtocol: new("-1"), IpRanges: ipRanges(own)}}
	if len(allowed) == 0 {
		return all
	}
	const ssh, api, firstNodePort, lastNodePort = 22, 6443, 30000, 32767
	for _, ports := range []struct {
		protocol string
		from, to int32
	}{
		{"tcp", ssh, ssh}, {"tcp", api, api}, {"tcp", cluster.PeerPort, cluster.PeerPort}, {"tcp", cluster.AgentPort, cluster.AgentPort},
		{"udp", cluster.OverlayPort, cluster.OverlayPort}, {"tcp", firstNodePort, lastNodePort}, {"udp", firstNodePort, lastNodePort},
	} {
		all = append(all, types.IpPermission{IpProtocol: &ports.protocol, FromPort: &ports.from, ToPort: &ports.to, IpRanges: ipRanges(allowed)})
	}
	return all
}

func (p *Provider) deleteGroup(ctx context.Context, m cloud.Machine) error {
	found, err := p.groups(ctx, m)
	if len(found) > 0 {
		_, err = p.ec2.DeleteSecurityGroup(ctx, &ec2.DeleteSecurityGroupInput{GroupId: found[0].GroupId})
	}
	return unless("NotFound", err)
}

// ensureAddress gives an instance its reserved address. The two kinds differ only in how they are looked up.
func (p *Provider) ensureAddress(ctx context.Context, m cloud.Machine, instance string) (string, error) {
	filters, auto := ownedBy(m), m.Spec.AWS.ReservedIP == "auto"
	if !auto {
		filters = filter("public-ip", m.Spec.AWS.ReservedIP)
	}
	found, err := p.ec2.DescribeAddresses(ctx, &ec2.DescribeAddressesInput{Filters: filters})
	switch {
	case err != nil:
		return "", err
	case len(found.Addresses) == 0 && !auto:
		return "", fmt.Errorf("this account has no Elastic IP %s in %s", m.Spec.AWS.ReservedIP, p.config.Region)
	case len(found.Addresses) == 0:
		return "", cmp.Or(p.allocate(ctx, m), cloud.Pending("its address"))
	}
	p.allocated.Delete(m.UID)
	// A restart while the list lagged may have led to a second one.
	chosen := max(slices.IndexFunc(found.Addresses, func(a types.Address) bool { return aws.ToString(a.InstanceId) == instance }), 0)
	address := found.Addresses[chosen]
	if err := p.release(ctx, slices.Delete(found.Addresses, chosen, chosen+1)); err != nil {
		return "", err
	}
	if holder := aws.ToString(address.InstanceId); holder != instance {
		if aws.ToString(address.AssociationId) != "" {
			return "", fmt.Errorf("the address %s is in use: take it from %s first", *address.PublicIp, cmp.Or(holder, aws.ToString(address.NetworkInterfaceId)))
		}
		_, err = p.ec2.AssociateAddress(ctx, &ec2.AssociateAddressInput{AllocationId: address.AllocationId, InstanceId: &instance, AllowReassociation: new(false)})
	}
	return *address.PublicIp, err
}

// allocate has no client token. So the SDK must not repeat it, and nor is it repeated while the list may lag.
func (p *Provider) allocate(ctx context.Context, m cloud.Machine) error {
	if last, ok := p.allocated.Load(m.UID); ok && time.Since(last.(time.Time)) < p.Grace {
		return nil
	}
	_, err := p.ec2.AllocateAddress(ctx, &ec2.AllocateAddressInput{Domain: types.DomainTypeVpc, TagSpecifications: tags(m, types.ResourceTypeElasticIp)},
		func(o *ec2.Options) { o.Retryer = aws.NopRetryer{} })
	if _, refused := errors.AsType[smithy.APIError](err); !refused {
		p.allocated.Store(m.UID, time.Now())
	}
	return err
}

// releaseAddresses knows Wherry's by their tag, and so never releases one of the user's.
func (p *Provider) releaseAddresses(ctx context.Context, m cloud.Machine) error {
	found, err := p.ec2.DescribeAddresses(ctx, &ec2.DescribeAddressesInput{Filters: ownedBy(m)})
	if err != nil {
		return err
	}
	return p.release(ctx, found.Addresses)
}

func (p *Provider) release(ctx context.Context, addresses []types.Address) (failure error) {
	for _, address := range addresses {
		_, err := p.ec2.ReleaseAddress(ctx, &ec2.ReleaseAddressInput{AllocationId: address.AllocationId})
		failure = errors.Join(failure, unless("NotFound", err))
	}
	return failure
}
