package cloudtest

import (
	"context"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/controllers"
)

// Timing is brisk.
var Timing = cloud.Timing{Poll: 40 * time.Millisecond, Watch: 200 * time.Millisecond, Join: time.Minute, Settle: 3 * time.Second}

// Account applies the manifest that runs wherry-cloud in a pod, apart from that pod, and returns its identity.
// The test must be of a package beside this one.
func Account(t *testing.T, admin *rest.Config) *rest.Config {
	manifest, err := os.ReadFile("../../config/cloud/wherry-cloud.yaml")
	Must(t, err)
	c, err := client.New(admin, client.Options{})
	Must(t, err)
	for document := range strings.SplitSeq(string(manifest), "\n---\n") {
		var object unstructured.Unstructured
		Must(t, yaml.Unmarshal([]byte(document), &object))
		options := []client.CreateOption{client.FieldValidation(metav1.FieldValidationStrict)}
		if object.GetKind() == "Deployment" {
			options = append(options, client.DryRunAll)
		}
		Must(t, c.Create(t.Context(), &object, options...))
	}
	account := rest.CopyConfig(admin)
	account.Impersonate.UserName = "system:serviceaccount:kube-system:wherry-cloud"
	return account
}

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
