package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"wherry.dev/wherry/nodeagent/network/dns"
	"wherry.dev/wherry/nodeagent/network/firewall"
	"wherry.dev/wherry/nodeagent/network/nft"
	"wherry.dev/wherry/nodeagent/network/podlink"
)

const (
	// checkPeriod paces the look at what the kernel does not announce: legacy iptables, the forwarding
	// switch, and ports that the host's programs have given up.
	checkPeriod = 30 * time.Second
	// settleTime lets a firewall's reload finish, and paces a fight with a program that undoes our work.
	settleTime = 250 * time.Millisecond
)

// Run keeps the rules current and serves DNS until ctx ends. It leaves links and rules in place.
// Trouble with the kernel is retried and shown by Status, not returned.
func (n *Network) Run(ctx context.Context) error {
	defer n.stop()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return watchAddresses(ctx, n.disturbed.Raise) })
	group.Go(func() error {
		n.proxy.AdoptHostPorts(n.links.Address)
		select {
		case <-n.released:
		case <-ctx.Done():
			return nil
		}
		// An earlier agent's rules serve on until we know what replaces them.
		if n.catalog.Wait(ctx) == nil && cache.WaitFor(ctx, "", n.opts.Nodes.Informer().HasSyncedChecker(),
			n.opts.Policies.Informer().HasSyncedChecker(), n.opts.OwnPods.Informer().HasSyncedChecker()) {
			n.loop(ctx, group)
		}
		return nil
	})
	return group.Wait()
}

func (n *Network) stop() {
	n.proxy.Close()
	n.setRulesErr(errStopped)
	finishPass(n.beginPass(), errStopped)
}

// loop makes a pass whenever there is news. Changes that arrive during one or its rest share the next, so there
// is batching under load and no delay otherwise.
func (n *Network) loop(ctx context.Context, group *errgroup.Group) {
	log := logr.FromContextOrDiscard(ctx)
	var (
		server    *dns.Server
		hostErr   error
		retryIn   time.Duration
		disturbed <-chan struct{}
		pace      pacer
	)
	// checkHost puts right all that is not in our table.
	checkHost := func() (err error) {
		if err := podlink.RouteRanges(n.opts.Cluster, n.opts.NodeIP); err != nil {
			return err
		}
		if server == nil {
			if server, err = dns.Listen(n.opts.Cluster, n.catalog, n.namespaceAt); err != nil {
				return err
			}
			n.proxy.SetDNS(server.Addr())
			group.Go(func() error { return server.Serve(ctx) })
		}
		uplink := podlink.Uplink(n.opts.NodeIP)
		// One node that cannot be routed to must not make this one unready. The next check tries again.
		if err := n.connectNodes(ctx, uplink); err != nil {
			log.Error(err, "Cannot route to every other node")
		}
		return n.firewall.Ensure(ctx, uplink.Name)
	}
	check := time.NewTimer(0)
	defer check.Stop()
	for due := true; ; {
		if due {
			hostErr, disturbed = checkHost(), n.disturbed
			check.Reset(wait.Jitter(checkPeriod, 0.2))
			n.proxy.RetryPorts()
			if n.tableTouched.Swap(false) {
				log.Info("Restoring the nftables table, which another program changed")
				n.proxy.Invalidate()
			}
		}
		waiters, began := n.beginPass(), time.Now()
		n.stagePolicies()
		// The table's error goes first: it names a missing kernel feature, which iptables also trips on.
		err := cmp.Or(n.proxy.Sync(ctx), hostErr)
		if ctx.Err() != nil {
			finishPass(waiters, errStopped)
			return
		}
		n.setRulesErr(err)
		finishPass(waiters, err)
		if err == nil && n.opts.Balanced != nil {
			if services, changed := n.proxy.Balanced(); changed {
				n.opts.Balanced(services)
			}
		}
		if err == nil {
			// A failure here is retried, but leaves the node Ready.
			err = n.proxy.DeleteStaleFlows()
		}
		if err == nil {
			retryIn = 0
		} else if due || retryIn == 0 {
			retryIn = min(max(2*retryIn, settleTime), checkPeriod)
			check.Reset(retryIn)
			log.Error(err, "Setting up the node's network failed", "retryIn", retryIn)
		}

		time.Sleep(pace.restAfter(began, time.Now()))
		due = false
		select {
		case <-ctx.Done():
			return
		case <-n.wake:
		case <-n.moved:
			due = true
		case <-disturbed:
			// Deaf until the check, so that a stream of changes cannot put it off.
			disturbed = nil
			check.Reset(settleTime)
		case <-check.C:
			due = true
		}
	}
}

func (n *Network) tableChanged(table string) {
	if table == nft.TableName || table == "" {
		n.tableTouched.Store(true)
	}
	if table == nft.TableName || table == firewall.Table || table == firewall.FirewalldTable || table == "" {
		n.disturbed.Raise()
	}
}

// awaitPass returns the result of a pass that begins after the call.
func (n *Network) awaitPass(ctx context.Context) error {
	result := make(chan error, 1)
	n.mu.Lock()
	n.nextPass = append(n.nextPass, result)
	stopped := errors.Is(n.rulesErr, errStopped)
	n.mu.Unlock()
	if stopped {
		return errStopped
	}
	n.wake.Raise()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *Network) beginPass() (waiters []chan<- error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	waiters, n.nextPass = n.nextPass, nil
	return waiters
}

func finishPass(waiters []chan<- error, err error) {
	for _, waiter := range waiters {
		waiter <- err
	}
}

// watchAddresses reports changes to the host's addresses. When the node's address lapses, the kernel
// silently drops the routes that name it as their source.
func watchAddresses(ctx context.Context, changed func()) error {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: unix.RTMGRP_IPV4_IFADDR})
	if err != nil {
		return fmt.Errorf("watching the host's addresses: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for {
		_, err := conn.Receive()
		if ctx.Err() != nil {
			return nil
		}
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return fmt.Errorf("watching the host's addresses: %w", err)
		}
		changed()
	}
}
