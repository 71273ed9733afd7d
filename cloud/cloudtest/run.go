package cloudtest

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/controllers"
)

// Timing is brisk.
var Timing = cloud.Timing{Poll: 40 * time.Millisecond, Watch: 200 * time.Millisecond, Join: time.Minute, Settle: time.Second}

// Run runs the controllers until stop is called, or the test ends.
func Run(t *testing.T, config *rest.Config, providers cloud.Providers) (stop func()) {
	ctrl.SetLogger(logr.Discard())
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := controllers.Run(ctx, config, providers, Timing); err != nil && ctx.Err() == nil {
			t.Errorf("the controllers ended: %v", err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// Await waits until a description of the world is as wanted.
func Await(t *testing.T, want string, describe func() string) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for got := describe(); got != want; got = describe() {
		if time.Sleep(30 * time.Millisecond); time.Now().After(deadline) {
			t.Fatalf("got  %s\nwant %s", got, want)
		}
	}
}
