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

func run(ctx context.Context, host *lab.Host, verb string) error {
	module, err := exec.CommandContext(ctx, "go", "env", "GOMOD").Output()
	if err != nil {
		return err
	}
	_, err = host.Run(ctx, filepath.Join(filepath.Dir(strings.TrimSpace(string(module))), "hack", "upstream"), verb)
	return err
}
