// Bench measures Wherry and upstream Kubernetes on lab hosts, and prints the
// figures with their ratios. Only ratios from one run mean anything.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"wherry.dev/wherry/test/lab"
	"wherry.dev/wherry/test/upstream"
)

const chartFile = "docs/performance.svg"

// figures are what one system measured.
type figures struct {
	firstPod, podReady, deployment, service, writes time.Duration
	idle, loaded, agent                             memory
	// idleCPU is a share of one core, and idleWrites is in bytes a day.
	idleCPU, idleWrites float64
}

// A system is one of the two contestants.
type system struct {
	// prepare does what an installation does once, and is not timed.
	prepare, start func(context.Context, *lab.Host) error
	// programs are its own processes, as opposed to those of the container engine and the pods.
	programs []string
	// nodePrograms are those of them that every node runs, if they can be told apart.
	nodePrograms []string
	isUpstream   bool
	// patience is added to the time that a measurement may take.
	patience time.Duration
}

var upstreamSystem = system{
	prepare: func(ctx context.Context, host *lab.Host) error {
		if err := upstream.Prepare(ctx, host); err != nil {
			return err
		}
		// Upstream runs on a containerd of its own, and must not be charged for Docker.
		_, err := host.Run(ctx, "sh", "-c", "kill $(cat /run/docker.pid); while [ -e /run/docker.pid ]; do sleep 0.1; done")
		return err
	},
	start:        upstream.Start,
	programs:     []string{"etcd", "kube-apiserver", "kube-controller", "kube-scheduler", "kubelet", "kube-proxy", "coredns"},
	nodePrograms: []string{"kubelet", "kube-proxy"},
	isUpstream:   true,
}

func wherrySystem(binary string, flags ...string) system {
	return system{
		prepare: func(context.Context, *lab.Host) error { return nil },
		start: func(ctx context.Context, host *lab.Host) error {
			_, err := host.Start(ctx, append([]string{"env", "-u", "KUBECONFIG", "-u", "SUDO_USER", binary, "up"}, flags...)...)
			return err
		},
		programs: []string{"wherry"},
	}
}

func main() {
	binary := flag.String("wherry", "bin/wherry", "the binary to measure")
	length := flag.Duration("for", time.Hour, "how long the churn lasts")
	flag.Func("nodes", "one number of simulated nodes, in place of 50 and 500", func(text string) error {
		nodes, err := strconv.Atoi(text)
		fleetSizes = []int{nodes}
		return err
	})
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, *binary, flag.Args(), *length); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, built string, names []string, length time.Duration) error {
	// Any other process that ran the same file would take a share of its pages.
	dir, err := os.MkdirTemp("", "wherry-program-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	binary := filepath.Join(dir, "wherry")
	// A copy made in one write would be cached in huge pages, which the kernel maps whole.
	if output, err := exec.CommandContext(ctx, "install", built, binary).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	reports := map[string]func(context.Context, string) error{
		"compare": compare, "idle": reportLongIdle, "scale": reportScale, "binding": reportBinding, "endpoints": reportEndpoints,
		"churn": func(ctx context.Context, binary string) error { return reportChurn(ctx, binary, length) },
	}
	if len(names) == 0 || slices.ContainsFunc(names, func(name string) bool { return reports[name] == nil }) {
		return fmt.Errorf("name one or more of %s", slices.Sorted(maps.Keys(reports)))
	}
	for _, name := range names {
		if err := reports[name](ctx, binary); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		fmt.Println()
	}
	return nil
}

func compare(ctx context.Context, binary string) error {
	fmt.Fprintln(os.Stderr, "Measuring Wherry, then upstream, then both by turns, then Wherry on two hosts. That takes about twenty minutes.")
	ours, err := onFreshHost(ctx, wherrySystem(binary), measureAlone)
	if err != nil {
		return fmt.Errorf("measuring Wherry: %w", err)
	}
	theirs, err := onFreshHost(ctx, upstreamSystem, measureAlone)
	if err != nil {
		return fmt.Errorf("measuring upstream: %w", err)
	}
	if err := measureByTurns(ctx, wherrySystem(binary), &ours, &theirs); err != nil {
		return fmt.Errorf("measuring both by turns: %w", err)
	}
	f, err := measureFootprints(ctx, binary)
	if err != nil {
		return fmt.Errorf("measuring Wherry's memory after use, and its agent's: %w", err)
	}
	ours.agent = f.agent
	writeTable(os.Stdout, rows(allGoals, theirs, ours))
	fmt.Printf("\nAfter use, idle memory settles at %d MiB, %.2f× the fresh figure, and its anonymous part at %d MiB, %.2f×.\n",
		f.used.total/mib, float64(f.used.total)/float64(ours.idle.total), f.used.anonymous/mib, float64(f.used.anonymous)/float64(ours.idle.anonymous))
	fmt.Printf("The anonymous part is %d MiB against %d for the agent alone, and %d against %d with 60 pods.\n",
		ours.agent.anonymous/mib, theirs.agent.anonymous/mib, ours.loaded.anonymous/mib, theirs.loaded.anonymous/mib)
	var chart bytes.Buffer
	writeChart(&chart, rows(allGoals, theirs, ours))
	return os.WriteFile(chartFile, chart.Bytes(), 0o644)
}

func onFreshHost[T any](ctx context.Context, s system, measure func(context.Context, *lab.Host, system) (T, error)) (none T, err error) {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute+s.patience)
	defer cancel()
	dir, err := os.MkdirTemp("", "wherry-bench-")
	if err != nil {
		return none, err
	}
	l, err := lab.Up(ctx, dir, 1)
	if err != nil {
		return none, err
	}
	defer func() { err = errors.Join(err, l.Down()) }()
	if err := s.prepare(ctx, l.Hosts[0]); err != nil {
		return none, err
	}
	return measure(ctx, l.Hosts[0], s)
}
