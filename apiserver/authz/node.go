package authz

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/client-go/tools/cache"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

func rule(group, resources, verbs string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)}
}

var (
	// forAnyNode is allowed whatever the object's name. Admission confines the writes to the node's own
	// objects, which it can only tell from their content.
	forAnyNode = []rbacv1.PolicyRule{
		rule("", "services", "get list watch"),
		rule("discovery.k8s.io", "endpointslices", "get list watch"),
		rule("networking.k8s.io", "networkpolicies ingresses ingressclasses", "get list watch"),
		rule("node.k8s.io", "runtimeclasses", "get list watch"),
		rule("", "nodes", "create get list watch"),
		rule("", "events", "create update patch"),
		rule("events.k8s.io", "events", "create update patch"),
		rule("authentication.k8s.io", "tokenreviews", "create"),
		rule("authorization.k8s.io", "subjectaccessreviews", "create"),
		rule("certificates.k8s.io", "certificatesigningrequests", "create get list watch"),
	}
	// forOwnName is allowed on the object that has the node's name.
	forOwnName = []rbacv1.PolicyRule{
		rule("", "nodes", "update patch"),
		rule("", "nodes/status", "get update patch"),
	}
	forOwnLease = rule("coordination.k8s.io", "leases", "get create update patch delete")
	// forOwnPods is allowed on the node's pods, and on what they refer to.
	forOwnPods = []rbacv1.PolicyRule{
		rule("", "pods", "get delete"),
		rule("", "pods/status", "get update patch"),
		rule("", "pods/"+cluster.ImageSubresource, "get"),
		rule("", "secrets configmaps persistentvolumeclaims", "get list watch"),
		rule("", "serviceaccounts", "get"),
		rule("", "serviceaccounts/token", "create"),
	}
	listPods  = rule("", "pods", "list watch")
	getVolume = rule("", "persistentvolumes", "get")
	// These are for the built-in volumes on the node. Admission confines updates to their finalizer.
	listVolumes  = rule("", "persistentvolumes", "list watch")
	updateVolume = rule("", "persistentvolumes", "update")
)

const byUse = "use"

// Nodes authorizes agents, so that a stolen node yields only what its own pods held anyway.
type Nodes struct {
	registry *registry.Registry
	pods     cache.Indexer
}

// NewNodes must be called before the informer of pods starts. It takes the informer for its own.
func NewNodes(r *registry.Registry, pods cache.SharedIndexInformer) (*Nodes, error) {
	if err := pods.SetTransform(toUses); err != nil {
		return nil, err
	}
	return &Nodes{registry: r, pods: pods.GetIndexer()},
		pods.AddIndexers(cache.Indexers{byUse: func(obj any) ([]string, error) { return obj.(*podUses).keys, nil }})
}

func (n *Nodes) allows(ctx context.Context, a authorizer.Attributes) (bool, error) {
	node, ok := cluster.NodeOf(a.GetUser())
	switch {
	case !ok:
		return false, nil
	case anyRuleAllows(forAnyNode, a):
		return true, nil
	case anyRuleAllows(forOwnName, a):
		return a.GetName() == node, nil
	case ruleAllows(&forOwnLease, a):
		return a.GetNamespace() == corev1.NamespaceNodeLease && (a.GetName() == node || a.GetVerb() == "create"), nil
	case ruleAllows(&listPods, a):
		selector, _ := a.GetFieldSelector() // One that cannot be parsed selects no node.
		return slices.ContainsFunc(selector, func(r fields.Requirement) bool {
			return r.Field == "spec.nodeName" && r.Operator == selection.Equals && r.Value == node
		}), nil
	case ruleAllows(&listVolumes, a):
		selector, _ := a.GetLabelSelector()
		return slices.ContainsFunc(selector, func(r labels.Requirement) bool {
			return r.Key() == cluster.VolumeNodeLabel && r.Operator() == selection.Equals && r.Values().Has(cluster.VolumeNode(node))
		}), nil
	case a.GetName() == "":
		return false, nil
	case ruleAllows(&updateVolume, a):
		volume, err := registry.Get[*corev1.PersistentVolume](ctx, n.registry, "", a.GetName())
		if apierrors.IsNotFound(err) {
			return true, nil // The agent needs to hear that it is gone. Admission lets no node create one.
		}
		return err == nil && volume.Labels[cluster.VolumeNodeLabel] == cluster.VolumeNode(node), err
	case anyRuleAllows(forOwnPods, a):
		if used, err := n.uses(ctx, node, a.GetResource(), a.GetNamespace(), a.GetName()); used || err != nil || a.GetResource() != "secrets" {
			return used, err
		}
		return n.servesIngressWith(ctx, node, a.GetNamespace(), a.GetName())
	case ruleAllows(&getVolume, a):
		return n.usesVolume(ctx, node, a.GetName())
	}
	return false, nil
}

func (n *Nodes) uses(ctx context.Context, node, resource, namespace, name string) (bool, error) {
	if resource == "pods" {
		return n.runs(ctx, node, namespace, name)
	}
	key := useKey(node, resource, namespace, name)
	if users, err := n.pods.IndexKeys(byUse, key); len(users) > 0 || err != nil || namespace == "" {
		return len(users) > 0, err
	}
	// The agent may have heard of a pod before this server's informer has.
	pods, err := registry.Select[*corev1.Pod](ctx, n.registry, namespace, fields.OneTermEqualSelector("spec.nodeName", node))
	return slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return slices.Contains(useKeys(pod), key) }), err
}

func (n *Nodes) runs(ctx context.Context, node, namespace, name string) (bool, error) {
	if namespace == "" {
		return false, nil
	}
	if cached, found, _ := n.pods.GetByKey(cache.NewObjectName(namespace, name).String()); found && cached.(*podUses).node == node {
		return true, nil
	}
	// That a pod is gone is no secret, and an agent needs to hear it rather than a refusal.
	pod, err := registry.Get[*corev1.Pod](ctx, n.registry, namespace, name)
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return err == nil && pod.Spec.NodeName == node, err
}

func (n *Nodes) usesVolume(ctx context.Context, node, name string) (bool, error) {
	volume, err := registry.Get[*corev1.PersistentVolume](ctx, n.registry, "", name)
	if apierrors.IsNotFound(err) || (err == nil && volume.Spec.ClaimRef == nil) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return n.uses(ctx, node, "persistentvolumeclaims", volume.Spec.ClaimRef.Namespace, volume.Spec.ClaimRef.Name)
}

// servesIngressWith reports whether a node is chosen for ingress, and a Secret is one of its certificates.
func (n *Nodes) servesIngressWith(ctx context.Context, name, namespace, secret string) (bool, error) {
	node, err := registry.Get[*corev1.Node](ctx, n.registry, "", name)
	if apierrors.IsNotFound(err) || namespace == "" {
		return false, nil
	}
	if err != nil || !cluster.IsIngressNode(node) {
		return false, err
	}
	ingresses, err := registry.List[*networkingv1.Ingress](ctx, n.registry, namespace)
	return slices.ContainsFunc(ingresses, func(ingress *networkingv1.Ingress) bool {
		return cluster.IsBuiltIn(ingress) && slices.ContainsFunc(ingress.Spec.TLS, func(tls networkingv1.IngressTLS) bool { return tls.SecretName == secret })
	}), err
}
