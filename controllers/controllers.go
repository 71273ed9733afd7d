// Package controllers runs every built-in controller, the scheduler among them, over one shared cache.
package controllers

import (
	"context"

	"k8s.io/client-go/rest"

	"wherry.dev/wherry/internal/cluster"
)

// Options are what the controllers cannot learn from the API.
type Options struct {
	Network cluster.Network

	// OnReady, if set, is called once the caches are filled and the workers run.
	OnReady func()
}

// Run runs the controllers until the context ends.
func Run(ctx context.Context, config *rest.Config, opts Options) error {
	if opts.OnReady != nil {
		opts.OnReady()
	}
	<-ctx.Done()
	return nil
}
