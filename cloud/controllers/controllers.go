// Package controllers runs the machine controllers.
package controllers

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrlconfig "sigs.k8s.io/controller-runtime/pkg/config"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/machine"
	"wherry.dev/wherry/cloud/node"
	"wherry.dev/wherry/cloud/pool"
	"wherry.dev/wherry/config"
	"wherry.dev/wherry/internal/crd"
)

// An Extender is a provider with controllers of its own.
type Extender interface {
	SetupWithManager(ctrl.Manager, cloud.Timing) error
}

// Run installs the kinds and, while no other process does, runs their controllers until ctx ends.
func Run(ctx context.Context, cluster *rest.Config, providers cloud.Providers, timing cloud.Timing) error {
	if err := crd.Define(ctx, cluster, config.JoinTokens, config.Machines, config.MachinePools); err != nil {
		return fmt.Errorf("installing the kinds: %w", err)
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return err
	}
	m, err := ctrl.NewManager(cluster, ctrl.Options{
		Scheme: scheme, Logger: ctrl.LoggerFrom(ctx), Metrics: metricsserver.Options{BindAddress: "0"},
		Controller:     ctrlconfig.Controller{SkipNameValidation: new(true)},
		LeaderElection: true, LeaderElectionID: "wherry-cloud", LeaderElectionNamespace: metav1.NamespaceSystem, LeaderElectionReleaseOnCancel: true,
		Cache: cache.Options{DefaultTransform: cache.TransformStripManagedFields()},
		// A stale answer about these could cost a machine, or its data.
		Client: client.Options{Cache: &client.CacheOptions{DisableFor: []client.Object{
			&v1alpha1.Machine{}, &v1alpha1.MachinePool{}, &v1alpha1.JoinToken{},
			&corev1.Secret{}, &corev1.ConfigMap{}, &corev1.PersistentVolume{}, &discoveryv1.EndpointSlice{},
		}}},
	})
	if err != nil {
		return err
	}
	err = errors.Join(
		(&machine.Reconciler{Client: m.GetClient(), Providers: providers, Timing: timing}).SetupWithManager(m),
		(&node.Reconciler{Client: m.GetClient(), Providers: providers, Timing: timing}).SetupWithManager(m),
		(&pool.Reconciler{Client: m.GetClient(), Timing: timing}).SetupWithManager(m),
	)
	for _, provider := range providers {
		if extender, ok := provider.(Extender); ok {
			err = errors.Join(err, extender.SetupWithManager(m, timing))
		}
	}
	if err != nil {
		return err
	}
	return m.Start(ctx)
}
