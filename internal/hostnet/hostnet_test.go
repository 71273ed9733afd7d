package hostnet

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet/netnstest"
)

func TestPrimaryAddressFollowsTheDefaultRoute(t *testing.T) {
	if !netnstest.Isolate(t) {
		return
	}
	if addr, err := PrimaryAddress(); err == nil {
		t.Errorf("a host with only loopback has the address %s", addr)
	}
	for _, step := range []struct{ script, want string }{
		{"ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0", "172.17.0.1"},
		{"ip link add eth0 up type veth peer name eth1; ip link set eth1 up; ip addr add 192.0.2.5/24 dev eth0", "192.0.2.5"},
		{"ip addr add 198.51.100.5/24 dev eth0; ip route add default via 198.51.100.1 metric 20", "198.51.100.5"},
		{"ip addr add 203.0.113.5/24 dev eth1; ip route add default via 203.0.113.1 metric 10", "203.0.113.5"},
	} {
		netnstest.Here.Run(t, step.script)
		if got, err := PrimaryAddress(); got.String() != step.want {
			t.Errorf("after %q: got %s, %v; want %s", step.script, got, err, step.want)
		}
	}
}

func TestRangesAvoidARoutedTenNetwork(t *testing.T) {
	if !netnstest.Isolate(t) {
		return
	}
	netnstest.Here.Run(t, `ip link add eth0 up type veth peer name eth1; ip link set eth1 up
		ip addr add 10.1.2.3/24 dev eth0; ip route add 10.0.0.0/8 via 10.1.2.1
		ip route add 0.0.0.0/1 via 10.1.2.1; ip route add 128.0.0.0/1 via 10.1.2.1
		ip route add 172.16.9.0/24 dev eth0 table 52`)
	pod, service, err := ChooseRanges()
	if got, want := pod.String()+" "+service.String(), "100.80.0.0/16 100.81.0.0/16"; got != want {
		t.Fatalf("got %s, %v; want %s", got, err, want)
	}
	netnstest.Here.Run(t, "ip route add 100.80.0.0/16 dev lo proto 87")
	if err := CheckRange(pod); err != nil {
		t.Errorf("the cluster's own route counts against it: %v", err)
	}
	for prefix, want := range map[string]string{
		"10.42.0.0/16": "route to 10.0.0.0/8", "10.1.0.0/16": "eth0", "169.254.0.0/20": "link-local", "fd00::/64": "IPv6",
	} {
		if err := CheckRange(netip.MustParsePrefix(prefix)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("CheckRange(%s) = %v, want an error about %s", prefix, err, want)
		}
	}
}

func TestRangesAvoidDockersConfiguredPools(t *testing.T) {
	config := filepath.Join(t.TempDir(), "daemon.json")
	if err := os.WriteFile(config, []byte(`{"bip": "10.54.0.1/24", "default-address-pools": [{"base": "10.52.0.0/15", "size": 24}]}`), 0o600); err != nil {
		t.Fatal(err)
	}
	pod, service, err := choose(dockerPools(config))
	if got, want := pod.String()+" "+service.String(), "10.55.0.0/16 10.56.0.0/16"; got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestChosenRangesAreValidAndFree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		claims := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) claim {
			near := rapid.SampledFrom(candidates()).Draw(t, "near")
			return claim{prefix: netip.PrefixFrom(near.Addr(), rapid.IntRange(8, 32).Draw(t, "bits")).Masked()}
		}), 0, 3).Draw(t, "claims")
		pod, service, err := choose(claims)
		if err == nil {
			err = cluster.Network{PodCIDR: pod, ServiceCIDR: service}.Validate()
		}
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range claims {
			if c.prefix.Overlaps(pod) || c.prefix.Overlaps(service) {
				t.Fatalf("%s and %s overlap %s", pod, service, c.prefix)
			}
		}
	})
}
