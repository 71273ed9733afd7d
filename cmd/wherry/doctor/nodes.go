package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/hostnet"
	"wherry.dev/wherry/nodeagent/network/peers"
)

const (
	dialTimeout = 3 * time.Second
	// mostSkew is well below what would make a fresh token or certificate seem to come from the future.
	mostSkew = 30 * time.Second

	nodeCredentials = "node-client.pem"
)

// knock opens a connection and closes it again.
func knock(ctx context.Context, address string) error {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
	if err == nil {
		return conn.Close()
	}
	return err
}

// reachPort judges the path to a port on which Wherry should be listening.
func reachPort(ctx context.Context, what, address string) Finding {
	_, port, _ := net.SplitHostPort(address)
	switch err := knock(ctx, address); {
	case err == nil:
		return Finding{Status: OK, Detail: what + " answers at " + address}
	case errors.Is(err, syscall.ECONNREFUSED):
		return Finding{Status: Problem, Detail: what + " refuses connections at " + address, Remedy: "start Wherry there; if it runs, allow TCP " + port + " in its firewall"}
	default:
		return Finding{Status: Problem, Detail: fmt.Sprintf("%s cannot be reached (%v)", what, err), Remedy: "see that the host is up, and allow TCP " + port + " from this one in every firewall between them"}
	}
}

// reachPods knocks at addresses that no pod has, so that the other node's refusal shows the path to be open both ways.
func reachPods(ctx context.Context, name string, peer peers.Peer) Finding {
	link, routed := hostnet.RoutesToPeer(peer.PodCIDR)
	if !routed {
		return Finding{Status: Problem, Detail: "there is no route to the pods of " + name, Remedy: "start Wherry here; if it runs, see wherry why"}
	}
	if err := knock(ctx, at(peer.PodCIDR.Addr().Next(), discardPort)); err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		return Finding{Status: OK, Detail: "the pods of " + name + " are reached by " + link}
	}
	remedy := "have the hosts' network carry the pod range; on a cloud, turn off its check of source and destination addresses"
	if link == peers.TunnelLink {
		remedy = fmt.Sprintf("allow UDP %d both ways between this host and %s", cluster.OverlayPort, peer.Addr)
	}
	return Finding{Status: Problem, Detail: "the pods of " + name + " cannot be reached by " + link, Remedy: remedy}
}

const discardPort = 9

// runAll adds the findings of probes that run side by side.
func (e *exam) runAll(probes []func() Finding) {
	findings := make([]Finding, len(probes))
	var group errgroup.Group
	group.SetLimit(64)
	for i, probe := range probes {
		group.Go(func() error { findings[i] = probe(); return nil })
	}
	_ = group.Wait()
	for _, f := range findings {
		e.add(f.Status, f.Detail, f.Remedy)
	}
}

func (e *exam) nodes(ctx context.Context) {
	servers := slices.Concat(e.Addresses, e.Servers)
	if e.Server != "" {
		servers = []string{e.Server}
	}
	var probes []func() Finding
	for _, server := range servers {
		probes = append(probes, func() Finding { return reachPort(ctx, "the API", server) })
	}
	e.runAll(probes)
	switch {
	case !e.isServer && !e.isNode && e.Server == "":
		e.add(Skipped, "no cluster can be read from "+e.DataDir, "to check the path to a server before joining, give its URL")
	case e.isServer && !e.running:
		e.add(Skipped, "Wherry is not running, so the other nodes are unknown", "start it, and check again")
	case e.isServer || e.isNode:
		if err := e.cluster(ctx, servers); err != nil {
			e.problem(fmt.Errorf("the nodes cannot be listed (%w)", err), "see the log of wherry up on the server, and compare the hosts' clocks")
		}
	}
}

// credentials returns the administrator's on a server, and the node's own elsewhere.
func (e *exam) credentials(ctx context.Context, servers []string) (*rest.Config, error) {
	if e.isServer {
		return clientcmd.BuildConfigFromFlags("", e.AdminKubeconfig)
	}
	config := &rest.Config{}
	config.CertFile = filepath.Join(e.DataDir, nodeCredentials)
	config.KeyFile, config.ServerName = config.CertFile, cluster.APIService
	for _, server := range servers {
		if config.Host = "https://" + server; knock(ctx, server) == nil {
			return config, json.Unmarshal(e.CA, &config.CAData)
		}
	}
	return nil, errors.New("no server answers")
}

func (e *exam) cluster(ctx context.Context, servers []string) error {
	config, err := e.credentials(ctx, servers)
	if err != nil {
		return err
	}
	var skew time.Duration
	config.Timeout = 3 * dialTimeout
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return skewMeter{next, &skew} })
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if skew.Abs() > mostSkew {
		e.add(Problem, fmt.Sprintf("this host's clock is %s from the server's", skew.Abs().Round(time.Second)), "run timedatectl set-ntp true on both")
	}
	if err != nil {
		return err
	}
	var probes []func() Finding
	for _, node := range nodes.Items {
		if peer := peers.Of(&node, e.Network.PodCIDR); peer.Addr.IsValid() && !hostnet.Has(peer.Addr) && peer.Addr != e.NodeIP {
			probes = append(probes, e.probesOf(ctx, &node, peer)...)
		}
	}
	if e.runAll(probes); len(probes) == 0 {
		e.ok("the API answers at %s, and there is no other node", strings.TrimPrefix(config.Host, "https://"))
	}
	return nil
}

func (e *exam) probesOf(ctx context.Context, node *corev1.Node, peer peers.Peer) (probes []func() Finding) {
	port := func(what string, number uint16) {
		probes = append(probes, func() Finding { return reachPort(ctx, what+" of "+node.Name, at(peer.Addr, number)) })
	}
	if e.isServer {
		port("the agent", uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port))
	}
	if _, isServer := node.Labels[cluster.ServerLabel]; isServer && e.isServer {
		port("the API", e.Port)
		if len(e.EtcdServers) == 0 {
			port("the store", e.PeerPort)
		}
	}
	if !e.NoAgent {
		probes = append(probes, func() Finding { return reachPods(ctx, node.Name, peer) })
	}
	return probes
}

// A skewMeter compares this host's clock with the date on each response.
type skewMeter struct {
	next http.RoundTripper
	skew *time.Duration
}

func (m skewMeter) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := m.next.RoundTrip(request)
	if err == nil {
		if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
			*m.skew = time.Since(date)
		}
	}
	return response, err
}
