package dns

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const (
	// HostFile is the host's resolver configuration.
	HostFile = "/etc/resolv.conf"
	// ResolvedFile lists the servers behind systemd-resolved's stub.
	ResolvedFile = "/run/systemd/resolve/resolv.conf"
)

// Resolver is the part of a resolv.conf that pods inherit.
type Resolver struct {
	Nameservers []netip.Addr
	Searches    []string
	Options     []string
}

// PodResolver reads the host's file and keeps the servers that a pod can reach: not IPv6, and not
// loopback, which in a pod is the pod. If that leaves none, it takes those in the fallback file.
func PodResolver(hostFile, fallbackFile string) (Resolver, error) {
	unreachable := func(addr netip.Addr) bool { return !addr.Is4() || addr.IsLoopback() || addr.IsUnspecified() }
	r, err := ReadResolver(hostFile)
	if err != nil {
		return r, err
	}
	if r.Nameservers = slices.DeleteFunc(r.Nameservers, unreachable); len(r.Nameservers) > 0 {
		return r, nil
	}
	fallback, err := ReadResolver(fallbackFile)
	if err != nil {
		return r, err
	}
	if r.Nameservers = slices.DeleteFunc(fallback.Nameservers, unreachable); len(r.Nameservers) == 0 {
		return r, fmt.Errorf("%s names no IPv4 server beyond loopback, which a pod cannot reach: add one, or use dnsPolicy ClusterFirst", hostFile)
	}
	return r, nil
}

// ReadResolver reads a resolv.conf. It takes a missing file for an empty one, as the C library does.
func ReadResolver(path string) (Resolver, error) {
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Resolver{}, fmt.Errorf("reading the host's resolver: %w", err)
	}
	return parseResolver(string(text)), nil
}

func parseResolver(text string) Resolver {
	var r Resolver
	for line := range strings.Lines(text) {
		if i := strings.IndexAny(line, "#;"); i >= 0 {
			line = line[:i]
		}
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		switch fields[0] {
		case "nameserver":
			if addr, err := netip.ParseAddr(fields[1]); err == nil {
				r.Nameservers = append(r.Nameservers, addr.Unmap())
			}
		case "search", "domain":
			// The last such line wins.
			r.Searches = nil
			for _, domain := range fields[1:] {
				if domain = strings.TrimRight(domain, "."); domain != "" {
					r.Searches = append(r.Searches, domain)
				}
			}
		case "options":
			r.Options = append(r.Options, fields[1:]...)
		}
	}
	return r
}
