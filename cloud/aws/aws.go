// Package aws makes EC2 instances in a VPC that exists.
//
// All that it makes carries the Machine's UID as a tag, and is found by that. EC2's lists lag behind its changes,
// so each request is also safe to repeat: by a client token, a unique name, or for addresses a later clean-up.
package aws

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
)

const machineTag = "wherry.dev/machine"

// Config is the section [aws].
type Config struct {
	Region string
	// VPC also pins the account: another's instances would simply seem to be missing.
	VPC string
	// Without these, the credentials come from where the AWS command line finds them.
	AccessKeyID     string `gcfg:"access-key-id"`
	SecretAccessKey string `gcfg:"secret-access-key"`
	Endpoint        string
}

// A Provider works in one VPC.
type Provider struct {
	// A new instance can be unknown for some minutes.
	cloud.Absences
	config Config
	ec2    *ec2.Client
	// allocated holds, by UID, when an address was asked for that is not listed yet.
	allocated sync.Map
}

// New does not connect yet.
func New(ctx context.Context, config Config, options ...func(*ec2.Options)) (*Provider, error) {
	if config.Region == "" || config.VPC == "" {
		return nil, errors.New("region and vpc are needed")
	}
	if (config.AccessKeyID == "") != (config.SecretAccessKey == "") {
		return nil, errors.New("access-key-id and secret-access-key go together")
	}
	settings := aws.Config{Region: config.Region, Credentials: credentials.NewStaticCredentialsProvider(config.AccessKeyID, config.SecretAccessKey, "")}
	if config.AccessKeyID == "" {
		var err error
		if settings, err = awsconfig.LoadDefaultConfig(ctx, awsconfig.WithRegion(config.Region)); err != nil {
			return nil, err
		}
	}
	if config.Endpoint != "" {
		settings.BaseEndpoint = &config.Endpoint
	}
	return &Provider{Absences: cloud.Absences{Grace: 5 * time.Minute}, config: config, ec2: ec2.NewFromConfig(settings, options...)}, nil
}

// hasCode reports whether EC2 refused with a code that ends in a word, such as NotFound.
func hasCode(err error, word string) bool {
	refusal, ok := errors.AsType[smithy.APIError](err)
	return ok && strings.HasSuffix(refusal.ErrorCode(), word)
}

// unless returns nil for the refusal that means "already done".
func unless(word string, err error) error {
	if hasCode(err, word) {
		return nil
	}
	return err
}

func filter(name, value string) []types.Filter {
	return []types.Filter{{Name: &name, Values: []string{value}}}
}

func ownedBy(m cloud.Machine) []types.Filter { return filter("tag:"+machineTag, string(m.UID)) }

func tags(m cloud.Machine, kind types.ResourceType) []types.TagSpecification {
	return []types.TagSpecification{{ResourceType: kind, Tags: []types.Tag{
		{Key: new(machineTag), Value: new(string(m.UID))}, {Key: new("Name"), Value: &m.Name},
	}}}
}

func (p *Provider) instances(ctx context.Context, filters []types.Filter) (all []types.Instance, _ error) {
	for pages := ec2.NewDescribeInstancesPaginator(p.ec2, &ec2.DescribeInstancesInput{Filters: filters}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, reservation := range page.Reservations {
			all = append(all, reservation.Instances...)
		}
	}
	return all, nil
}

func (p *Provider) vpc(ctx context.Context) (types.Vpc, error) {
	found, err := p.ec2.DescribeVpcs(ctx, &ec2.DescribeVpcsInput{Filters: filter("vpc-id", p.config.VPC)})
	if err != nil {
		return types.Vpc{}, err
	} else if len(found.Vpcs) == 0 {
		return types.Vpc{}, fmt.Errorf("this account has no %s in %s", p.config.VPC, p.config.Region)
	}
	return found.Vpcs[0], nil
}

func (p *Provider) describe(i types.Instance) cloud.Instance {
	zone := aws.ToString(i.Placement.AvailabilityZone)
	instance := cloud.Instance{ProviderID: "aws:///" + zone + "/" + aws.ToString(i.InstanceId), Region: p.config.Region, Zone: zone, Tunnel: true}
	instance.AddAddress(corev1.NodeInternalIP, aws.ToString(i.PrivateIpAddress))
	instance.AddAddress(corev1.NodeExternalIP, aws.ToString(i.PublicIpAddress))
	return instance
}

func isTerminated(i types.Instance) bool { return i.State.Name == types.InstanceStateNameTerminated }

// List implements cloud.Provider.
func (p *Provider) List(ctx context.Context) (instances []cloud.Instance, _ error) {
	all, err := p.instances(ctx, filter("vpc-id", p.config.VPC))
	for _, i := range all {
		if !isTerminated(i) {
			instances = append(instances, p.describe(i))
		}
	}
	return instances, err
}

// Get implements cloud.Provider.
func (p *Provider) Get(ctx context.Context, providerID string) (cloud.Instance, error) {
	folder, id := path.Split(strings.TrimPrefix(providerID, "aws://"))
	if zone := strings.Trim(folder, "/"); !strings.HasPrefix(id, "i-") || (zone != "" && !strings.HasPrefix(zone, p.config.Region)) {
		return cloud.Instance{}, fmt.Errorf("%s is not an instance of %s", providerID, p.config.Region)
	}
	found, err := p.instances(ctx, filter("instance-id", id))
	if err == nil && len(found) == 0 {
		if _, err = p.vpc(ctx); err == nil {
			return cloud.Instance{}, p.Missing(id)
		}
	}
	switch p.Reset(id); {
	case err != nil:
		return cloud.Instance{}, err
	case isTerminated(found[0]):
		return cloud.Instance{}, cloud.ErrGone
	}
	return p.describe(found[0]), nil
}
