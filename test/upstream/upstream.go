// Package upstream runs upstream Kubernetes on a lab host, as the reference for behaviour and the peer
// in benchmarks. hack/install upstream fetches its programs.
package upstream

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"

	"wherry.dev/wherry/test/lab"
)

// Prepare makes the certificates, settings and images. It is needed once for a host, and starts nothing.
func Prepare(ctx context.Context, host *lab.Host) error { return run(ctx, host, "prepare") }

// Start returns once the API answers and the other daemons have been started.
func Start(ctx context.Context, host *lab.Host) error { return run(ctx, host, "start") }

// Serve is Start for the control plane alone. The flags go to the controller manager and to the scheduler.
func Serve(ctx context.Context, host *lab.Host, flags ...string) error {
	return run(ctx, host, append([]string{"serve"}, flags...)...)
}

func run(ctx context.Context, host *lab.Host, args ...string) error {
	module, err := exec.CommandContext(ctx, "go", "env", "GOMOD").Output()
	if err != nil {
		return err
	}
	script := filepath.Join(filepath.Dir(strings.TrimSpace(string(module))), "hack", "upstream")
	_, err = host.Run(ctx, append([]string{script}, args...)...)
	return err
}
