package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

// errReported ends the program with status 1 after a command has said all there is to say.
var errReported = errors.New("already reported")

// clientFlags choose a cluster as kubectl's do.
type clientFlags struct{ kubeconfig, context, namespace string }

func (f *clientFlags) bind(flags *pflag.FlagSet, defaultNamespace string) {
	flags.StringVarP(&f.namespace, "namespace", "n", "", "`namespace` to work in (default "+defaultNamespace+")")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default as for kubectl, or else the one in the data folder)")
	flags.StringVar(&f.context, "context", "", "`name` of the kubeconfig's context (default the current one)")
}

// load returns the cluster's configuration, and the namespace of the flag or else of the context.
func (f *clientFlags) load() (*rest.Config, string, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.kubeconfig
	// Under sudo there is mostly no other, since wherry up wrote to the invoking user's.
	if spare := filepath.Join(defaultDataDir(), adminKubeconfig); os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" && syscall.Access(spare, readable) == nil {
		rules.Precedence = append(rules.Precedence, spare)
	}
	overrides := &clientcmd.ConfigOverrides{CurrentContext: f.context}
	overrides.Context.Namespace = f.namespace
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("no kubeconfig names a cluster: run wherry up, or give --kubeconfig")
	} else if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	config.QPS = -1
	namespace, _, err := loader.Namespace()
	return config, namespace, err
}

const readable = 4 // R_OK of access(2)

// clientContext ends on a signal. It also silences the libraries, whose errors the commands return.
func clientContext(ctx context.Context) (context.Context, context.CancelFunc) {
	klog.SetLogger(logr.Discard())
	ctrllog.SetLogger(logr.Discard())
	return signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
}
