package firewall

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wherry.dev/wherry/internal/hostnet/netnstest"
)

func TestRulesAreListedOnlyWhenTheyMayHaveChanged(t *testing.T) {
	if !netnstest.Isolate(t, "iptables", "iptables-nft") {
		return
	}
	host := netnstest.Here
	host.Run(t, "echo 1 >/proc/sys/net/ipv4/ip_forward; iptables-nft -P FORWARD DROP")
	f := Firewall{PodLinks: "wpod", PodCIDR: netip.MustParsePrefix("10.52.0.0/16"), ExposedMark: 1}
	ensure := func(uplink, want string) {
		t.Helper()
		// The first call may change the rules, and the second finds them right.
		for range 2 {
			if err := f.Ensure(t.Context(), uplink); err != nil {
				t.Fatal(err)
			}
		}
		if rules := host.Run(t, "iptables-nft -S"); !strings.Contains(rules, want) {
			t.Fatalf("%q is not among\n%s", want, rules)
		}
	}
	ensure("eth0", "-A FORWARD -j WHERRY-FORWARD")
	host.Run(t, "iptables-nft -F")
	ensure("eth0", "-A FORWARD -j WHERRY-FORWARD")
	ensure("br-lan", "-o br-lan -j ACCEPT")

	failing := t.TempDir()
	if err := os.WriteFile(filepath.Join(failing, "iptables-nft"), []byte("#!/bin/sh\nexit 1\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", failing)
	if err := f.Ensure(t.Context(), "br-lan"); err != nil {
		t.Errorf("iptables was run though nothing had changed: %v", err)
	}
	for range 2 {
		if f.Ensure(t.Context(), "eth0") == nil {
			t.Error("iptables was not run for a new uplink")
		}
	}
}
