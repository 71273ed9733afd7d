package aws

import (
	"encoding/base64"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
)

func TestContract(t *testing.T) {
	t.Parallel()
	a := newAccount(t)
	cloudtest.Contract(t, cloudtest.Peer{
		Faults: &a.Faults, Spec: v1alpha1.MachineSpec{AWS: &a.spec}, Resources: a.resources, New: func() cloud.Provider { return a.provider() },
		Stop: func(id string) {
			_, err := a.direct.StopInstances(t.Context(), &ec2.StopInstancesInput{InstanceIds: []string{path.Base(id)}})
			cloudtest.Must(t, err)
		},
		Remove: func(id string) {
			_, err := a.direct.TerminateInstances(t.Context(), &ec2.TerminateInstancesInput{InstanceIds: []string{path.Base(id)}})
			cloudtest.Must(t, err)
		},
	})
}

func TestAServerGetsItsVolumeAndEitherKindOfAddress(t *testing.T) {
	t.Parallel()
	a, ctx := newAccount(t), t.Context()
	p := a.provider()
	given, err := a.direct.AllocateAddress(ctx, &ec2.AllocateAddressInput{Domain: types.DomainTypeVpc})
	cloudtest.Must(t, err)
	for _, reserved := range []string{"auto", *given.PublicIp} {
		a.spec.ReservedIP = reserved
		m := cloudtest.Machine(v1alpha1.MachineSpec{AWS: &a.spec})
		made, err := cloudtest.Ensure(ctx, p, m)
		cloudtest.Must(t, err)
		id := path.Base(made.ProviderID)
		volumes, err := p.volumes(ctx, m)
		cloudtest.Must(t, err)
		// A tag that names another address must not matter.
		_, err = a.direct.CreateTags(ctx, &ec2.CreateTagsInput{Resources: []string{*volumes[0].VolumeId}, Tags: []types.Tag{{Key: new("kubernetes.io/master-ip"), Value: new("192.0.2.1")}}})
		cloudtest.Must(t, err)
		held, err := a.direct.DescribeAddresses(ctx, &ec2.DescribeAddressesInput{Filters: filter("instance-id", id)})
		cloudtest.Must(t, err)
		want := corev1.NodeAddress{Type: corev1.NodeExternalIP, Address: *held.Addresses[0].PublicIp}
		for _, form := range []string{made.ProviderID, "aws:////" + id, id} {
			found, err := p.Get(ctx, form)
			if !slices.Contains(made.Addresses, want) || !slices.Equal(found.Addresses, made.Addresses) || (want.Address == reserved) == (reserved == "auto") || found.Zone != "us-west-1b" {
				t.Errorf("with %s it has %v, but was made as %+v and is found as %+v, %v", reserved, want, made, found, err)
			}
		}
		attribute, err := a.direct.DescribeInstanceAttribute(ctx, &ec2.DescribeInstanceAttributeInput{InstanceId: &id, Attribute: types.InstanceAttributeNameUserData})
		cloudtest.Must(t, err)
		if userData, _ := base64.StdEncoding.DecodeString(*attribute.UserData.Value); !strings.Contains(string(userData), strings.ReplaceAll(*volumes[0].VolumeId, "-", "")) || *volumes[0].Attachments[0].InstanceId != id {
			t.Errorf("the volume is not attached, or not in the user data: %s", userData)
		}
		groups, err := p.groups(ctx, m)
		cloudtest.Must(t, err)
		var rules []string
		for _, rule := range groups[0].IpPermissions {
			for _, source := range rule.IpRanges {
				rules = append(rules, *rule.IpProtocol+" "+*source.CidrIp)
			}
		}
		if got := fmt.Sprint(len(rules), slices.Compact(slices.Sorted(slices.Values(rules)))); got != "8 [-1 10.20.16.0/20 tcp 10.0.0.0/8 udp 10.0.0.0/8]" {
			t.Errorf("the rules are %s", got)
		}
		if reserved != "auto" {
			rival := cloudtest.Machine(m.Spec)
			if _, err := cloudtest.Ensure(ctx, p, rival); err == nil || !strings.Contains(err.Error(), "is in use") {
				t.Errorf("a second machine with the address: got %v", err)
			}
			cloudtest.Must(t, cloudtest.Delete(ctx, p, rival))
		}
		if cloudtest.Must(t, cloudtest.Delete(ctx, p, m)); fmt.Sprint(a.resources()) != "[address]" {
			t.Errorf("%v are left, want only the user's address", a.resources())
		}
	}

	t.Log("an instance that is not listed is gone only after a while, and only in the right account")
	for _, step := range []struct {
		change func()
		gone   bool
	}{{func() {}, false}, {func() { p.Grace = 0 }, true}, {func() { p.config.VPC = "vpc-0" }, false}} {
		step.change()
		if _, err := p.Get(ctx, "aws:///us-west-1b/i-0"); err == nil || errors.Is(err, cloud.ErrGone) != step.gone {
			t.Errorf("got %v, want gone to be %v", err, step.gone)
		}
	}
}
