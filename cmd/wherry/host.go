package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"wherry.dev/wherry/apis/config"
	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/controlplane/etcd"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/nodeagent"
)

// nodeName is the name that the user gave, or else the one that the host has had, or else its host name.
func nodeName(c config.Config, stored string) (string, error) {
	name := cmp.Or(c.NodeName, stored)
	if name == "" {
		hostname, err := os.Hostname()
		if err != nil {
			return "", fmt.Errorf("reading the host name (%w): name the node with --node-name", err)
		}
		name = strings.ToLower(hostname)
	}
	if c.NoAgent {
		return name, nil
	}
	return name, cluster.CheckNodeName(name)
}

// complete fills in the address if the user left it to the host, and checks the rest, before anything is changed.
func complete(ctx context.Context, c *config.Config) error {
	if c.NodeName != "" {
		if _, err := nodeName(*c, ""); err != nil {
			return err
		}
	}
	if c.APIAddress != "" {
		server, err := serverURL(c.APIAddress, c.Port)
		if err != nil {
			return fmt.Errorf("--api-address: %w", err)
		}
		c.APIAddress = server.Host
	}
	if c.ClusterDomain != "" && len(validation.IsDNS1123Subdomain(c.ClusterDomain)) > 0 {
		return fmt.Errorf("--cluster-domain %q is not a DNS name in lower case", c.ClusterDomain)
	}
	if c.AuditLogPath != "" && c.AuditPolicyFile == "" {
		return errors.New("--audit-log-path needs --audit-policy-file to say what is logged")
	}
	if c.KubeAPIQPS > 0 && c.KubeAPIBurst < 1 {
		return errors.New("--kube-api-burst must be at least 1")
	}
	if err := metavalidation.ValidateLabels(c.NodeLabels, field.NewPath("--node-labels")).ToAggregate(); err != nil {
		return err
	}
	if c.ProxyBindAddress.IsValid() {
		socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: c.ProxyBindAddress.AsSlice()})
		if err != nil || c.ProxyBindAddress.IsUnspecified() {
			return fmt.Errorf("--proxy-bind-address %s is not one address of this host", c.ProxyBindAddress)
		}
		defer socket.Close()
	}
	if err := cmp.Or(agentPolicy(*c).Validate(), externalEtcd(*c).Validate()); err != nil {
		return err
	}
	return completeAddress(ctx, c)
}

func completeAddress(ctx context.Context, c *config.Config) (err error) {
	if c.BindAddress.IsUnspecified() {
		c.BindAddress = netip.Addr{}
	}
	if c.NodeIP = cmp.Or(c.NodeIP, c.BindAddress); !c.NodeIP.IsValid() {
		if !c.NoAgent {
			c.NodeIP, err = awaitAddress(ctx)
		} else if c.NodeIP, err = hostnet.PrimaryAddress(); err != nil {
			c.NodeIP, err = netip.AddrFrom4([4]byte{127, 0, 0, 1}), nil
		}
	}
	switch {
	case err != nil:
		return err
	case !c.NodeIP.Is4():
		return fmt.Errorf("%s is not an IPv4 address, and IPv6 is not supported", c.NodeIP)
	case c.BindAddress.IsValid() && c.BindAddress != c.NodeIP:
		return errors.New("--bind-address and --node-ip differ, so pods could not reach the API: give only one of them")
	case c.NodeIP.IsLoopback() && !c.NoAgent:
		return fmt.Errorf("pods could not reach the API at %s: choose another address, or add --no-agent", c.NodeIP)
	}
	return nil
}

func externalEtcd(c config.Config) etcd.External {
	return etcd.External{Servers: c.EtcdServers, CA: c.EtcdCAFile, Cert: c.EtcdCertFile, Key: c.EtcdKeyFile}
}

func agentPolicy(c config.Config) nodeagent.Policy {
	return nodeagent.Policy{
		MaxPods: c.MaxPods, Reserved: corev1.ResourceList(c.Reserve), EvictBelow: corev1.ResourceList(c.EvictBelow),
		AllowedUnsafeSysctls: c.AllowedUnsafeSysctls, DockerConfig: c.DockerConfig, ProxyAddress: c.ProxyBindAddress,
	}
}

// chooseNetwork takes the ranges that the user gave, and free ones for the rest.
func chooseNetwork(c config.Config) controlplane.NetworkFunc {
	return func(existing *cluster.Network) (cluster.Network, error) {
		overlay := func(n cluster.Network) cluster.Network {
			return cluster.Network{PodCIDR: cmp.Or(c.PodCIDR, n.PodCIDR), ServiceCIDR: cmp.Or(c.ServiceCIDR, n.ServiceCIDR), Domain: cmp.Or(c.ClusterDomain, n.Domain)}
		}
		if existing != nil {
			if overlay(*existing) != *existing {
				return *existing, fmt.Errorf("this cluster was created with --pod-cidr %s --service-cidr %s --cluster-domain %s, which cannot change: leave those flags out",
					existing.PodCIDR, existing.ServiceCIDR, existing.Domain)
			}
			return *existing, nil
		}
		free := cluster.Network{Domain: cluster.DefaultDomain}
		if !c.PodCIDR.IsValid() || !c.ServiceCIDR.IsValid() {
			var err error
			if free.PodCIDR, free.ServiceCIDR, err = hostnet.ChooseRanges(); err != nil {
				return free, err
			}
		}
		network := overlay(free)
		if err := network.Validate(); err != nil {
			return network, err
		}
		return network, cmp.Or(hostnet.CheckRange(network.PodCIDR), hostnet.CheckRange(network.ServiceCIDR))
	}
}

// listen binds a port, on all addresses if addr is not valid. flag is how the user chooses another port.
func listen(addr netip.Addr, port uint16, flag string) (net.Listener, error) {
	var host string
	if addr.IsValid() {
		host = addr.String()
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("port %d is in use: stop the program that has it, or choose another with %s", port, flag)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, fmt.Errorf("this host does not have the address %s: choose one that it has", addr)
	case err != nil:
		return nil, fmt.Errorf("cannot listen on port %d (%w): choose another with %s", port, err, flag)
	}
	return listener, nil
}
