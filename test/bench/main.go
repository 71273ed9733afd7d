// Bench measures Wherry and upstream Kubernetes one after the other on lab hosts, and prints the
// figures with their ratios. Only ratios from one run mean anything.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"wherry.dev/wherry/test/lab"
	"wherry.dev/wherry/test/upstream"
)

// figures are what one system measured.
type figures struct {
	firstPod, podReady, deployment, service, writes time.Duration
	idle, loaded                                    memory
	// idleCPU is a share of one core, and idleWrites is in bytes a day.
	idleCPU, idleWrites float64
}

// A system is one of the two contestants.
type system struct {
	// prepare does what an installation does once, and is not timed.
	prepare, start func(context.Context, *lab.Host) error
	// programs are its own processes, as opposed to those of the container engine and the pods.
	programs []string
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
	start:    upstream.Start,
	programs: []string{"etcd", "kube-apiserver", "kube-controller", "kube-scheduler", "kubelet", "kube-proxy", "coredns"},
}

func wherrySystem(binary string) system {
	return system{
		prepare: func(context.Context, *lab.Host) error { return nil },
		start: func(ctx context.Context, host *lab.Host) error {
			_, err := host.Start(ctx, "env", "-u", "KUBECONFIG", "-u", "SUDO_USER", binary, "up")
			return err
		},
		programs: []string{"wherry"},
	}
}

func main() {
	binary := flag.String("wherry", "bin/wherry", "the binary to measure")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, *binary); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, binary string) error {
	binary, err := filepath.Abs(binary)
	if err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Measuring Wherry, then upstream. Each takes about two minutes.")
	ours, err := onFreshHost(ctx, wherrySystem(binary))
	if err != nil {
		return fmt.Errorf("measuring Wherry: %w", err)
	}
	theirs, err := onFreshHost(ctx, upstreamSystem)
	if err != nil {
		return fmt.Errorf("measuring upstream: %w", err)
	}
	report(os.Stdout, theirs, ours)
	return nil
}

func onFreshHost(ctx context.Context, s system) (_ figures, err error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "wherry-bench-")
	if err != nil {
		return figures{}, err
	}
	l, err := lab.Up(ctx, dir, 1)
	if err != nil {
		return figures{}, err
	}
	defer func() { err = errors.Join(err, l.Down()) }()
	if err := s.prepare(ctx, l.Hosts[0]); err != nil {
		return figures{}, err
	}
	return measure(ctx, l.Hosts[0], s)
}

func report(out io.Writer, theirs, ours figures) {
	const mib = 1 << 20
	fmt.Fprintln(out, "| Figure | Upstream | Wherry | Ratio | Budget |\n|---|---|---|---|---|")
	for _, row := range []struct {
		name, format string
		budget       float64
		of           func(figures) float64
	}{
		{"Empty data folder to first pod Ready", "%.2f s", 8, func(f figures) float64 { return f.firstPod.Seconds() }},
		{"Idle memory, PSS, without the container engine", "%.0f MiB", 5, func(f figures) float64 { return float64(f.idle.total) / mib }},
		{"Of that, anonymous memory", "%.0f MiB", 6, func(f figures) float64 { return float64(f.idle.anonymous) / mib }},
		{"Idle CPU", "%.2f%% of a core", 10, func(f figures) float64 { return 100 * f.idleCPU }},
		{"Idle disk writes", "%.0f MiB a day", 100, func(f figures) float64 { return f.idleWrites / mib }},
		{"Pod created to Ready, median", "%.2f s", 1.8, func(f figures) float64 { return f.podReady.Seconds() }},
		{"Deployment of 50 created to all Ready", "%.1f s", 1.4, func(f figures) float64 { return f.deployment.Seconds() }},
		{"Memory with 60 pods, engine included", "%.0f MiB", 1.5, func(f figures) float64 { return float64(f.loaded.total) / mib }},
		{"Service created to first connection, median", "%.3f s", 10, func(f figures) float64 { return f.service.Seconds() }},
		{"2,000 ConfigMap writes, 8 clients", "%.2f s", 1.5, func(f figures) float64 { return f.writes.Seconds() }},
	} {
		ratio, verdict := row.of(theirs)/row.of(ours), "met"
		if ratio < row.budget {
			verdict = "missed"
		}
		shown := fmt.Sprintf("%.2f×", ratio)
		if row.of(ours) == 0 {
			shown = "none at all"
		}
		fmt.Fprintf(out, "| %s | "+row.format+" | "+row.format+" | %s | %g×, %s |\n", row.name, row.of(theirs), row.of(ours), shown, row.budget, verdict)
	}
}
