package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
	"wherry.dev/wherry/test/upstream"
)

const bindingRounds = 3

// reportBinding times the large Deployment alone. Sizes and systems take turns, since the machine's speed
// wanders. With its default limits upstream's time depends only on those, and is taken once.
func reportBinding(ctx context.Context, binary string) error {
	serving := func(flags ...string) system {
		s := upstreamSystem
		s.start = func(ctx context.Context, host *lab.Host) error { return upstream.Serve(ctx, host, flags...) }
		return s
	}
	all := make([]struct{ ours, lifted, limited bindings }, len(fleetSizes))
	for range bindingRounds {
		for i, nodes := range fleetSizes {
			if err := all[i].ours.add(ctx, manyNodes(binary, "--no-agent"), nodes); err != nil {
				return err
			}
		}
		for i, nodes := range fleetSizes {
			if err := all[i].lifted.add(ctx, serving("--kube-api-qps=10000", "--kube-api-burst=10000"), nodes); err != nil {
				return err
			}
		}
	}
	fmt.Println("| Nodes | Replicas | Wherry | For each replica | The server's CPU time for each | Upstream, rate limits lifted | Upstream's default |")
	fmt.Println("|---|---|---|---|---|---|---|")
	for i, nodes := range fleetSizes {
		b, replicas := &all[i], float64(nodes*largeReplicas)
		if err := b.limited.add(ctx, serving(), nodes); err != nil {
			return err
		}
		ours, lifted, limited := median(b.ours.took), median(b.lifted.took), median(b.limited.took)
		fmt.Printf("| %d | %.0f | %.1f s | %.1f ms | %.1f ms | %.1f s, %.2f× | %.1f s, %.0f× |\n",
			nodes, replicas, ours, 1000*ours/replicas, 1000*median(b.ours.cpu)/replicas, lifted, lifted/ours, limited, limited/ours)
	}
	return nil
}

// bindings are the runs of one system at one size, in seconds.
type bindings struct{ took, cpu []float64 }

// add makes one more run. It also logs how many of the scheduler's Events were written by its end, which is work that may be put off.
func (b *bindings) add(ctx context.Context, s system, nodes int) error {
	_, err := onFreshHost(ctx, s, func(ctx context.Context, host *lab.Host, s system) (took time.Duration, _ error) {
		f, err := newFleet(ctx, host, s, nodes)
		defer f.close()
		if err != nil {
			return 0, err
		}
		before, beforeErr := survey(host, s.programs)
		took, bindErr := f.bind(ctx, nodes*largeReplicas)
		after, afterErr := survey(host, s.programs)
		events, eventsErr := f.client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "reason=Scheduled"})
		if err := errors.Join(beforeErr, bindErr, afterErr, eventsErr); err != nil {
			return 0, err
		}
		cpu := after.cpu - before.cpu
		b.took, b.cpu = append(b.took, took.Seconds()), append(b.cpu, cpu.Seconds())
		fmt.Fprintf(os.Stderr, "%.1f s, %.1f s of CPU, and %d Scheduled Events\n", took.Seconds(), cpu.Seconds(), len(events.Items))
		return took, nil
	})
	if err != nil {
		return fmt.Errorf("with %d nodes: %w", nodes, err)
	}
	return nil
}
