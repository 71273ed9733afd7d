package aws

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud/cloudtest"
)

// account is moto behind a proxy that adds what EC2 has and moto lacks: throttling, lists that lag, and client tokens.
type account struct {
	cloudtest.Faults
	t    *testing.T
	moto string
	// direct goes past the proxy.
	direct *ec2.Client
	config Config
	spec   v1alpha1.AWSMachine

	calls int
	// lagging holds the lists whose next answer lacks what was just made.
	lagging map[string]bool
	// answered holds the request and the answer of each client token.
	answered map[string][2][]byte
}

var listOf = map[string]string{
	"RunInstances": "DescribeInstances", "CreateVolume": "DescribeVolumes", "AllocateAddress": "DescribeAddresses", "CreateSecurityGroup": "DescribeSecurityGroups",
}

func (a *account) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	form, _ := url.ParseQuery(string(body))
	action, token := form.Get("Action"), form.Get("Action")+form.Get("ClientToken")
	refuse := func(status int, code string) {
		w.WriteHeader(status)
		fmt.Fprintf(w, "<Response><Errors><Error><Code>%s</Code><Message>by the proxy</Message></Error></Errors></Response>", code)
	}
	earlier, repeated := a.answered[token]
	switch a.calls++; {
	case a.calls%7 == 0:
		refuse(http.StatusServiceUnavailable, "RequestLimitExceeded")
	case a.lagging[action]:
		a.lagging[action] = false
		fmt.Fprintf(w, "<%sResponse></%[1]sResponse>", action)
	case repeated && !bytes.Equal(earlier[0], body):
		a.t.Errorf("a client token comes with another request:\n%s\n%s", earlier[0], body)
		refuse(http.StatusBadRequest, "IdempotentParameterMismatch")
	case repeated:
		_, _ = w.Write(earlier[1])
	default:
		request, _ := http.NewRequest(http.MethodPost, a.moto, bytes.NewReader(body))
		request.Header = r.Header
		response, err := http.DefaultTransport.RoundTrip(request)
		if err != nil {
			refuse(http.StatusBadGateway, "Unavailable")
			return
		}
		defer response.Body.Close()
		answer, _ := io.ReadAll(response.Body)
		if list := listOf[action]; list != "" && response.StatusCode == http.StatusOK {
			if a.lagging[list] = true; form.Has("ClientToken") {
				a.answered[token] = [2][]byte{body, answer}
			}
		}
		w.WriteHeader(response.StatusCode)
		_, _ = w.Write(answer)
	}
}

func (a *account) provider() *Provider {
	p, err := New(a.t.Context(), a.config, func(o *ec2.Options) {
		o.Retryer = retry.NewStandard(func(o *retry.StandardOptions) {
			o.RateLimiter, o.Backoff = ratelimit.None, retry.BackoffDelayerFunc(func(int, error) (time.Duration, error) { return 0, nil })
		})
	})
	cloudtest.Must(a.t, err)
	return p
}

func startMoto(t *testing.T) string {
	program, _ := exec.LookPath("moto_server")
	if program == "" {
		t.Skip("this needs moto_server, which make test installs if there is micromamba")
	}
	free, err := net.Listen("tcp4", "127.0.0.1:0")
	cloudtest.Must(t, cmp.Or(err, free.Close()))
	images := filepath.Join(t.TempDir(), "images.json")
	cloudtest.Must(t, os.WriteFile(images, []byte(`[{"ami_id": "ami-1", "name": "a", "description": "a", "owner_id": "1", "public": true, "state": "available",
		"architecture": "x86_64", "image_type": "machine", "root_device_name": "/dev/xvda", "root_device_type": "ebs", "virtualization_type": "hvm"}]`), 0o600))
	moto := exec.CommandContext(t.Context(), program, "-H", "127.0.0.1", "-p", fmt.Sprint(free.Addr().(*net.TCPAddr).Port))
	moto.Env, moto.SysProcAttr = []string{"MOTO_AMIS_PATH=" + images}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cloudtest.Must(t, moto.Start())
	t.Cleanup(func() { _ = moto.Wait() })
	cloudtest.Await(t, "<nil>", func() string {
		conn, err := net.Dial("tcp", free.Addr().String())
		if err == nil {
			err = conn.Close()
		}
		return fmt.Sprint(err)
	})
	return "http://" + free.Addr().String()
}

// newAccount has a VPC and a subnet whose masks are not the usual ones.
func newAccount(t *testing.T) *account {
	a := &account{t: t, moto: startMoto(t), lagging: map[string]bool{}, answered: map[string][2][]byte{}}
	a.config = Config{Region: "us-west-1", VPC: "unknown", AccessKeyID: "dummy", SecretAccessKey: "dummy", Endpoint: a.moto}
	a.direct = a.provider().ec2
	vpc, err := a.direct.CreateVpc(t.Context(), &ec2.CreateVpcInput{CidrBlock: new("10.20.16.0/20")})
	cloudtest.Must(t, err)
	subnet, err := a.direct.CreateSubnet(t.Context(), &ec2.CreateSubnetInput{VpcId: vpc.Vpc.VpcId, CidrBlock: new("10.20.18.0/23"), AvailabilityZone: new("us-west-1b")})
	cloudtest.Must(t, err)
	proxy := a.Server(a)
	t.Cleanup(proxy.Close)
	a.config.VPC, a.config.Endpoint = *vpc.Vpc.VpcId, proxy.URL
	a.spec = v1alpha1.AWSMachine{
		Image: "ami-1", InstanceType: "t3.small", Subnet: *subnet.Subnet.SubnetId, DiskGiB: 20,
		AllowedRanges: []string{"10.0.0.0/8", "10.1.2.3/8"}, DataVolumeGiB: 5, ReservedIP: "auto",
	}
	return a
}

func (a *account) resources() []string {
	ctx := a.t.Context()
	instances, err1 := a.direct.DescribeInstances(ctx, &ec2.DescribeInstancesInput{Filters: filter("instance-state-name", "running")})
	volumes, err2 := a.direct.DescribeVolumes(ctx, &ec2.DescribeVolumesInput{})
	addresses, err3 := a.direct.DescribeAddresses(ctx, &ec2.DescribeAddressesInput{})
	groups, err4 := a.direct.DescribeSecurityGroups(ctx, &ec2.DescribeSecurityGroupsInput{})
	cloudtest.Must(a.t, cmp.Or(err1, err2, err3, err4))
	own := slices.DeleteFunc(groups.SecurityGroups, func(g types.SecurityGroup) bool { return aws.ToString(g.GroupName) == "default" })
	return strings.Fields(strings.Repeat("instance ", len(instances.Reservations)) + strings.Repeat("volume ", len(volumes.Volumes)) +
		strings.Repeat("address ", len(addresses.Addresses)) + strings.Repeat("group ", len(own)))
}
