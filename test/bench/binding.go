package main

import (
	"context"
	"fmt"
	"os"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/test/lab"
	"wherry.dev/wherry/test/upstream"
)

const bindingRounds = 3

// reportBinding times the large Deployment alone. Wherry and upstream without limits take turns, since the machine's
// speed wanders. With its default limits upstream's time depends only on those, and is taken once.
func reportBinding(ctx context.Context, binary string) error {
	serving := func(flags ...string) system {
		s := upstreamSystem
		s.start = func(ctx context.Context, host *lab.Host) error { return upstream.Serve(ctx, host, flags...) }
		return s
	}
	rivals := []system{manyNodes(binary, "--no-agent"), serving("--kube-api-qps=10000", "--kube-api-burst=10000")}
	fmt.Println("| Nodes | Replicas | Wherry | Upstream, rate limits lifted | Upstream's default |\n|---|---|---|---|---|")
	for _, nodes := range fleetSizes {
		times := make([][]float64, len(rivals))
		for range bindingRounds {
			for i, s := range rivals {
				took, err := timeBinding(ctx, s, nodes)
				if err != nil {
					return err
				}
				times[i] = append(times[i], took)
			}
		}
		limited, err := timeBinding(ctx, serving(), nodes)
		if err != nil {
			return err
		}
		ours, lifted := median(times[0]), median(times[1])
		fmt.Printf("| %d | %d | %.1f s | %.1f s, %.2f× | %.1f s, %.0f× |\n", nodes, nodes*largeReplicas, ours, lifted, lifted/ours, limited, limited/ours)
	}
	return nil
}

// timeBinding returns seconds. It also logs how many of the scheduler's Events were written by then, which is work that may be put off.
func timeBinding(ctx context.Context, s system, nodes int) (float64, error) {
	took, err := onFreshHost(ctx, s, func(ctx context.Context, host *lab.Host, s system) (time.Duration, error) {
		f, err := newFleet(ctx, host, s, nodes)
		defer f.close()
		if err != nil {
			return 0, err
		}
		took, err := f.bind(ctx, nodes*largeReplicas)
		if err != nil {
			return 0, err
		}
		events, err := f.client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "reason=Scheduled"})
		if err == nil {
			fmt.Fprintf(os.Stderr, "%.1f s, and %d Scheduled Events\n", took.Seconds(), len(events.Items))
		}
		return took, err
	})
	if err != nil {
		return 0, fmt.Errorf("with %d nodes: %w", nodes, err)
	}
	return took.Seconds(), nil
}
