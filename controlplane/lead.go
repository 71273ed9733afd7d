package controlplane

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/apiserver"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/controllers"
	"wherry.dev/wherry/controlplane/roster"
	"wherry.dev/wherry/internal/cluster"
)

const (
	leaderRetry = time.Second
	// probeTimeout is a little more than a server's own probe takes.
	probeTimeout = 2 * time.Second
)

// takeTurns does the leader's work in each term that falls to this server.
func (c *ControlPlane) takeTurns(ctx context.Context, config *rest.Config) {
	for ctx.Err() == nil {
		view := c.roster.View()
		if view.Term != (store.Fence{}) {
			c.lead(ctx, view.Term, config)
			continue
		}
		if slices.ContainsFunc(view.Servers, func(s roster.Server) bool { return s.Leads }) {
			c.markWorking()
		}
		select {
		case <-ctx.Done():
		case <-view.Stale:
		}
	}
}

// lead returns when the term is over.
func (c *ControlPlane) lead(ctx context.Context, term store.Fence, config *rest.Config) {
	log := klog.FromContext(ctx)
	log.V(1).Info("This server leads")
	ctx, end := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer end()
	defer c.server.Resign()
	if c.opts.NoControllers {
		c.markWorking()
	} else {
		running.Go(func() { c.runControllers(ctx, term, config) })
	}
	for view := c.roster.View(); view.Term == term; view = c.roster.View() {
		var retry <-chan time.Time
		if err := c.server.Publish(store.WithFence(ctx, term), view.Addresses()); err != nil {
			log.V(1).Info("Cannot publish the servers; retrying", "reason", err)
			retry = time.After(leaderRetry)
		}
		select {
		case <-ctx.Done():
			return
		case <-view.Stale:
		case <-retry:
		}
	}
}

// runControllers starts them afresh, with new caches and timers, until the term is over.
func (c *ControlPlane) runControllers(ctx context.Context, term store.Fence, config *rest.Config) {
	own := apiserver.Fenced(c.server.Direct(config, &user.DefaultInfo{Name: cluster.ControllersUser}), term)
	for ctx.Err() == nil {
		attempt, end := context.WithCancel(ctx)
		err := controllers.Run(attempt, own, controllers.Options{
			Network: c.Network(), Authority: c.ca, IssueToken: c.server.Issuer().IssueLasting,
			LoadBalancer: c.opts.LoadBalancer, Ingress: c.opts.Ingress, OnReady: c.markWorking,
			IsDead: func(ctx context.Context, node *corev1.Node) bool { return c.isDead(ctx, config, node) },
		})
		if end(); ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "The controllers stopped; starting them again")
			time.Sleep(leaderRetry)
		}
	}
}

// isDead has every server that is up probe a node's host. One that gives no verdict has no say.
func (c *ControlPlane) isDead(ctx context.Context, config *rest.Config, node *corev1.Node) bool {
	var answered atomic.Bool
	var probes sync.WaitGroup
	for _, server := range c.roster.View().Servers {
		if server.Up && server.ID != c.identity.ServerID {
			probes.Go(func() {
				if dead, err := askProbe(ctx, config, server, node.Name); err == nil && !dead {
					answered.Store(true)
				}
			})
		}
	}
	dead := cluster.IsDead(ctx, node)
	probes.Wait()
	return dead && !answered.Load()
}

func askProbe(ctx context.Context, config *rest.Config, server roster.Server, node string) (dead bool, _ error) {
	config = rest.CopyConfig(config)
	config.Host = "https://" + server.API.String()
	client, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return false, err
	}
	verdict, err := client.RESTClient().Get().AbsPath(apiserver.ProbePath).Param("node", node).Timeout(probeTimeout).DoRaw(ctx)
	if err != nil {
		return false, err
	}
	err = json.Unmarshal(verdict, &dead)
	return dead, err
}
