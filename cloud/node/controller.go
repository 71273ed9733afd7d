// Package node tells each Node what its provider knows of it, and deletes those whose instance is gone.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/internal/cluster"
)

// ExternalIDAnnotation holds an instance's ExternalID. The Node's field of that name is obsolete.
const ExternalIDAnnotation = "wherry.dev/external-id"

// Changes passes the updates of a Node that say something about its machine.
var Changes = predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
	old, now := e.ObjectOld.(*corev1.Node), e.ObjectNew.(*corev1.Node)
	return cluster.IsReady(old) != cluster.IsReady(now) || old.Spec.ProviderID != now.Spec.ProviderID || !slices.Equal(old.Status.Addresses, now.Status.Addresses)
}}

// A Reconciler asks about a node when that changes, and again and again only while it is not ready.
type Reconciler struct {
	client.Client
	Providers cloud.Providers
	cloud.Timing
}

// SetupWithManager adds the controller.
func (r *Reconciler) SetupWithManager(m ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(m).For(&corev1.Node{}, builder.WithPredicates(Changes)).WithOptions(r.Options()).
		Complete(reconcile.AsReconciler(r.Client, r))
}

// Reconcile looks after one Node.
func (r *Reconciler) Reconcile(ctx context.Context, node *corev1.Node) (ctrl.Result, error) {
	instance, err := r.find(ctx, node)
	switch ready := cluster.IsReady(node); {
	case errors.Is(err, cloud.ErrGone) && ready:
		// Whatever still reports as this node is not gone. If it falls silent, this is asked again.
		return ctrl.Result{}, nil
	case errors.Is(err, cloud.ErrGone):
		ctrl.LoggerFrom(ctx).Info("Deleting a Node whose machine is gone", "providerID", node.Spec.ProviderID)
		return r.afterWrite(r.Delete(ctx, node, client.Preconditions{UID: &node.UID, ResourceVersion: &node.ResourceVersion}))
	case err != nil:
		return ctrl.Result{}, fmt.Errorf("cannot tell what has become of the node's machine: %w", err)
	case instance.ProviderID == "":
		// Its provider may list it later, such as once a guest agent runs.
		return ctrl.Result{RequeueAfter: 20 * r.Watch}, nil
	default:
		if err := r.describe(ctx, node, instance); err != nil || ready {
			return r.afterWrite(err)
		}
		return ctrl.Result{RequeueAfter: r.Watch}, nil
	}
}

// afterWrite takes a lost race for no fault, since others write to a Node too.
func (r *Reconciler) afterWrite(err error) (ctrl.Result, error) {
	if apierrors.IsConflict(err) {
		return ctrl.Result{RequeueAfter: r.Poll}, nil
	}
	return ctrl.Result{}, client.IgnoreNotFound(err)
}

// find returns the zero Instance for a node that is no provider's.
func (r *Reconciler) find(ctx context.Context, node *corev1.Node) (cloud.Instance, error) {
	if id := node.Spec.ProviderID; id != "" {
		if provider := r.Providers.Of(id); provider != nil {
			return lookUp(ctx, provider, id, node.Annotations[ExternalIDAnnotation])
		}
		return cloud.Instance{}, nil
	}
	// The address of a silent node may be another instance's by now.
	if !cluster.IsReady(node) {
		return cloud.Instance{}, nil
	}
	var all []cloud.Instance
	for name, provider := range r.Providers {
		instances, err := provider.List(ctx)
		if err != nil {
			return cloud.Instance{}, fmt.Errorf("%s: %w", name, err)
		}
		all = append(all, instances...)
	}
	return identify(node, all), nil
}

// lookUp also finds an instance that has come back under another id.
func lookUp(ctx context.Context, provider cloud.Provider, id, externalID string) (cloud.Instance, error) {
	instance, err := provider.Get(ctx, id)
	if !errors.Is(err, cloud.ErrGone) || externalID == "" {
		return instance, err
	}
	all, err := provider.List(ctx)
	if i := slices.IndexFunc(all, func(i cloud.Instance) bool { return i.ExternalID == externalID }); i >= 0 {
		return all[i], err
	}
	return cloud.Instance{}, cmp.Or(err, cloud.ErrGone)
}

// identify picks the only instance with a node's firmware id or, failing that, the only one with its address.
func identify(node *corev1.Node, instances []cloud.Instance) cloud.Instance {
	for _, matches := range []func(cloud.Instance) bool{
		func(i cloud.Instance) bool {
			return i.SystemUUID != "" && strings.EqualFold(i.SystemUUID, node.Status.NodeInfo.SystemUUID)
		},
		func(i cloud.Instance) bool {
			// Private addresses repeat from one hypervisor to the next.
			another := i.SystemUUID != "" && node.Status.NodeInfo.SystemUUID != ""
			return !another && slices.ContainsFunc(i.Addresses, func(a corev1.NodeAddress) bool {
				return a.Type == corev1.NodeInternalIP && slices.Contains(node.Status.Addresses, a)
			})
		},
	} {
		if found := slices.DeleteFunc(slices.Clone(instances), func(i cloud.Instance) bool { return !matches(i) }); len(found) == 1 {
			return found[0]
		}
	}
	return cloud.Instance{}
}

// describe leaves the internal address to the agent, which knows the one that it uses.
func (r *Reconciler) describe(ctx context.Context, node *corev1.Node, instance cloud.Instance) error {
	next := node.DeepCopy()
	next.Spec.ProviderID = cmp.Or(node.Spec.ProviderID, instance.ProviderID)
	for key, value := range map[string]string{corev1.LabelTopologyRegion: instance.Region, corev1.LabelTopologyZone: instance.Zone} {
		if value != "" && len(content.IsLabelValue(value)) == 0 {
			metav1.SetMetaDataLabel(&next.ObjectMeta, key, value)
		}
	}
	if instance.Tunnel && !metav1.HasLabel(next.ObjectMeta, cluster.TunnelLabel) {
		metav1.SetMetaDataLabel(&next.ObjectMeta, cluster.TunnelLabel, "true")
	}
	if instance.ExternalID != "" {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, ExternalIDAnnotation, instance.ExternalID)
	}
	if !equality.Semantic.DeepEqual(next, node) {
		if err := r.Update(ctx, next); err != nil {
			return err
		}
	}
	isExternal := func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeExternalIP }
	addresses := slices.DeleteFunc(slices.Clone(next.Status.Addresses), isExternal)
	for _, address := range instance.Addresses {
		if isExternal(address) {
			addresses = append(addresses, address)
		}
	}
	if slices.Equal(addresses, next.Status.Addresses) {
		return nil
	}
	next.Status.Addresses = addresses
	return r.Status().Update(ctx, next)
}
