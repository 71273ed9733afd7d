// Package controllers runs every built-in controller, the scheduler among them, over one shared cache.
package controllers

import (
	"context"
	"fmt"

	"k8s.io/client-go/rest"

	"wherry.dev/wherry/controllers/admissionpolicy"
	"wherry.dev/wherry/controllers/autoscaler"
	"wherry.dev/wherry/controllers/certificates"
	"wherry.dev/wherry/controllers/clusterrole"
	"wherry.dev/wherry/controllers/cronjob"
	"wherry.dev/wherry/controllers/daemonset"
	"wherry.dev/wherry/controllers/deployment"
	"wherry.dev/wherry/controllers/disruption"
	"wherry.dev/wherry/controllers/endpoints"
	"wherry.dev/wherry/controllers/garbage"
	"wherry.dev/wherry/controllers/ingress"
	"wherry.dev/wherry/controllers/internal/control"
	"wherry.dev/wherry/controllers/job"
	"wherry.dev/wherry/controllers/loadbalancer"
	"wherry.dev/wherry/controllers/namespace"
	"wherry.dev/wherry/controllers/networkpolicy"
	"wherry.dev/wherry/controllers/node"
	"wherry.dev/wherry/controllers/podgc"
	"wherry.dev/wherry/controllers/replicaset"
	"wherry.dev/wherry/controllers/resourcequota"
	"wherry.dev/wherry/controllers/scheduler"
	"wherry.dev/wherry/controllers/statefulset"
	"wherry.dev/wherry/controllers/tokensecret"
	"wherry.dev/wherry/controllers/volume"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/pki"
)

// Options are what the controllers cannot learn from the API.
type Options struct {
	Network cluster.Network
	// LoadBalancer has the nodes serve Services of that type.
	LoadBalancer bool
	// Ingress keeps the built-in IngressClass.
	Ingress bool
	// IsDead probes the host of a silent node.
	IsDead node.Prober
	// Authority signs approved certificate requests, and IssueToken the tokens in Secrets.
	Authority  pki.Authority
	IssueToken tokensecret.IssueFunc

	// OnReady, if set, is called once the caches are filled and the workers run.
	OnReady func()
}

// Run runs the controllers until the context ends.
func Run(ctx context.Context, config *rest.Config, opts Options) error {
	m, err := control.NewManager(ctx, config)
	if err != nil {
		return fmt.Errorf("setting up the controllers: %w", err)
	}
	scheduler.Add(m)

	replicaset.Add(m)
	deployment.Add(m)
	statefulset.Add(m)
	daemonset.Add(m)
	job.Add(m)
	cronjob.Add(m)
	autoscaler.Add(m)
	disruption.Add(m)
	podgc.Add(m)

	endpoints.Add(m)
	networkpolicy.Add(m, opts.Network.DNSAddr())
	loadbalancer.Add(m, opts.LoadBalancer)
	ingress.Add(m, opts.Ingress)
	volume.Add(m)

	node.AddRanges(m, opts.Network.PodCIDR)
	node.AddLifecycle(m, opts.IsDead)
	node.AddEviction(m)

	namespace.AddContents(m)
	namespace.AddDeletion(m)
	resourcequota.Add(m)
	garbage.Add(m)

	clusterrole.Add(m)
	admissionpolicy.Add(m)
	certificates.Add(m, opts.Authority)
	tokensecret.Add(m, opts.IssueToken, config.CAData)
	return m.Run(ctx, opts.OnReady)
}
