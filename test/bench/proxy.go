package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
)

const (
	// streamChanges are enough for some to meet a garbage collection in the server.
	runChanges, streamChanges = 101, 501
	endpointGoal              = 50 * time.Millisecond
	// changePause keeps one change from sharing a transaction with the last.
	changePause, lull = 100 * time.Millisecond, 2 * time.Second
	// floodPause is between the changes that another client makes in a flood.
	floodPause = 20 * time.Millisecond
	// shortRun is the changes that replacing one pod makes.
	shortRun = 4
	// kernelPatience bounds the wait for one change.
	kernelPatience = time.Minute
)

type endpointFigures struct {
	// load runs from the first Service's creation until the kernel has them all.
	load time.Duration
	// The rest are times from just before a write to the API until the kernel announces the endpoint.
	inRuns, steady, flooded []time.Duration
}

func reportEndpoints(ctx context.Context, binary string) error {
	fmt.Println("| Services | Simulated nodes | All created and in the kernel | A change in a short run, median and worst | In a steady stream | Of those, over the goal | In a flood |")
	fmt.Println("|---|---|---|---|---|---|---|")
	summary := func(times []time.Duration) string {
		return fmt.Sprintf("%.1f and %.1f ms", 1e3*median(times).Seconds(), 1e3*slices.Max(times).Seconds())
	}
	for _, size := range []struct{ services, nodes int }{{200, 0}, {2000, 0}, {2000, slices.Max(fleetSizes)}} {
		f, err := onFreshHost(ctx, manyNodes(binary), func(ctx context.Context, host *lab.Host, s system) (endpointFigures, error) {
			return measureEndpointChange(ctx, host, s, size.services, size.nodes)
		})
		if err != nil {
			return fmt.Errorf("with %d Services and %d simulated nodes: %w", size.services, size.nodes, err)
		}
		late := slices.DeleteFunc(slices.Concat(f.inRuns, f.steady), func(took time.Duration) bool { return took < endpointGoal })
		fmt.Printf("| %d | %d | %.1f s | %s | %s | %d of %d | %s |\n",
			size.services, size.nodes, f.load.Seconds(), summary(f.inRuns), summary(f.steady), len(late), runChanges+streamChanges, summary(f.flooded))
	}
	return nil
}

// measureEndpointChange makes Services with five endpoints each, and then replaces one endpoint at a time.
func measureEndpointChange(ctx context.Context, host *lab.Host, system system, services, nodes int) (f endpointFigures, err error) {
	s, err := newFleet(ctx, host, system, nodes)
	defer s.close()
	if err != nil {
		return f, err
	}
	if err := s.firstPod(ctx); err != nil {
		return f, fmt.Errorf("first pod: %w", err)
	}
	began := time.Now()
	endpointSlices := make([]*discoveryv1.EndpointSlice, services)
	var clients errgroup.Group
	clients.SetLimit(8)
	for i := range services {
		clients.Go(func() (err error) {
			endpointSlices[i], err = s.createBackedService(ctx, i)
			return err
		})
	}
	if err := clients.Wait(); err != nil {
		return f, err
	}
	rules, err := watchRules(host)
	if err != nil {
		return f, err
	}
	defer rules.Close()
	round := 0
	change := func() (err error) {
		round++
		i, addr := round*services/runChanges%services, backend((services+1)*podsPerService+round)
		endpointSlices[i].Endpoints[round%podsPerService].Addresses = []string{addr.String()}
		if endpointSlices[i], err = s.client.DiscoveryV1().EndpointSlices(namespace).Update(ctx, endpointSlices[i], metav1.UpdateOptions{}); err != nil {
			return err
		}
		return awaitAddress(rules, addr)
	}
	// A watch keeps the order of writes, so the kernel has every slice once it has a later change to one.
	if err := change(); err != nil {
		return f, err
	}
	f.load = time.Since(began)

	if f.inRuns, err = timeChanges(ctx, runChanges, inRunsOf(shortRun), change); err != nil {
		return f, err
	}
	if f.steady, err = timeChanges(ctx, streamChanges, inRunsOf(streamChanges), change); err != nil {
		return f, err
	}
	flooding, stop := context.WithCancel(ctx)
	clients.Go(func() error { return s.flood(flooding, services) })
	f.flooded, err = timeChanges(ctx, runChanges, atRandom, change)
	stop()
	return f, errors.Join(err, clients.Wait())
}

// flood makes the i-th Service, and turns one of its endpoints on and off until ctx ends.
func (s *session) flood(ctx context.Context, i int) error {
	lasting := context.WithoutCancel(ctx)
	slice, err := s.createBackedService(lasting, i)
	for ready := false; err == nil && sleep(ctx, floodPause) == nil; ready = !ready {
		slice.Endpoints[0].Conditions.Ready = new(ready)
		slice, err = s.client.DiscoveryV1().EndpointSlices(namespace).Update(lasting, slice, metav1.UpdateOptions{})
	}
	return err
}

// inRunsOf puts a lull before each run of changes.
func inRunsOf(length int) func(i int) time.Duration {
	return func(i int) time.Duration {
		if i%length == 0 {
			return lull
		}
		return changePause
	}
}

// atRandom keeps changes from falling in step with the server's batches.
func atRandom(int) time.Duration { return changePause + rand.N(time.Second) }

func timeChanges(ctx context.Context, count int, pauseBefore func(i int) time.Duration, change func() error) (times []time.Duration, _ error) {
	for i := range count {
		if err := sleep(ctx, pauseBefore(i)); err != nil {
			return nil, err
		}
		began := time.Now()
		if err := change(); err != nil {
			return nil, err
		}
		times = append(times, time.Since(began))
	}
	return times, nil
}

// backend returns the n-th address of the range that is set aside for benchmarks. Nothing is sent to it.
func backend(n int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}) }

func (s *session) createBackedService(ctx context.Context, i int) (*discoveryv1.EndpointSlice, error) {
	name := fmt.Sprint("service-", i)
	if _, err := s.client.CoreV1().Services(namespace).Create(ctx, &corev1.Service{
		Name: name, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: port}}},
	}, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	slice := &discoveryv1.EndpointSlice{
		Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name},
		AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(port))}},
	}
	for j := range podsPerService {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{backend(i*podsPerService + j).String()}})
	}
	return s.client.DiscoveryV1().EndpointSlices(namespace).Create(ctx, slice, metav1.CreateOptions{})
}

// watchRules subscribes to a host's nftables announcements, which the kernel sends once a transaction is in force.
func watchRules(host *lab.Host) (*netlink.Conn, error) {
	pid, err := host.InitPID()
	if err != nil {
		return nil, err
	}
	network, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	defer network.Close()
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: int(network.Fd())})
	if err != nil {
		return nil, fmt.Errorf("watching nftables: %w", err)
	}
	// One transaction may announce thousands of rules at once.
	if err := errors.Join(conn.SetReadBuffer(64<<20), conn.JoinGroup(unix.NFNLGRP_NFTABLES)); err != nil {
		return nil, errors.Join(fmt.Errorf("watching nftables: %w", err), conn.Close())
	}
	return conn, nil
}

// awaitAddress returns when the kernel announces something that holds an address.
func awaitAddress(rules *netlink.Conn, addr netip.Addr) error {
	for err := rules.SetReadDeadline(time.Now().Add(kernelPatience)); ; {
		if err != nil {
			return fmt.Errorf("waiting for endpoint %s to reach the kernel: %w", addr, err)
		}
		var messages []netlink.Message
		messages, err = rules.Receive()
		if slices.ContainsFunc(messages, func(m netlink.Message) bool { return bytes.Contains(m.Data, addr.AsSlice()) }) {
			return nil
		}
	}
}
