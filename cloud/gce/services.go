package gce

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/node"
	"wherry.dev/wherry/internal/cluster"
)

// Class is the loadBalancerClass of the Services that get a balancer. It also names their finalizer and condition.
const Class = "wherry.dev/gce"

type services struct {
	client.Client
	provider *Provider
}

func wantsBalancer(s *corev1.Service) bool {
	return s.Spec.Type == corev1.ServiceTypeLoadBalancer && ptr.Deref(s.Spec.LoadBalancerClass, "") == Class && s.DeletionTimestamp == nil
}

// SetupWithManager adds the controller of Services.
func (p *Provider) SetupWithManager(m ctrl.Manager, timing cloud.Timing) error {
	r := services{m.GetClient(), p}
	ours := predicate.NewPredicateFuncs(func(s client.Object) bool {
		return wantsBalancer(s.(*corev1.Service)) || controllerutil.ContainsFinalizer(s, Class)
	})
	return ctrl.NewControllerManagedBy(m).For(&corev1.Service{}, builder.WithPredicates(ours)).
		Watches(&corev1.Node{}, handler.EnqueueRequestsFromMapFunc(r.all), builder.WithPredicates(predicate.Or[client.Object](node.Changes, predicate.LabelChangedPredicate{}))).
		WithOptions(timing.Options()).Complete(reconcile.AsReconciler(r.Client, r))
}

func (r services) all(ctx context.Context, _ client.Object) (requests []reconcile.Request) {
	var list corev1.ServiceList
	_ = r.List(ctx, &list) // A cache that runs does not fail.
	for i := range list.Items {
		if service := &list.Items[i]; wantsBalancer(service) {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(service)})
		}
	}
	return requests
}

func balancerName(s *corev1.Service) string { return "wherry-" + string(s.UID) }

func (r services) Reconcile(ctx context.Context, s *corev1.Service) (ctrl.Result, error) {
	if !wantsBalancer(s) {
		return ctrl.Result{}, r.release(ctx, s)
	}
	if controllerutil.AddFinalizer(s, Class) {
		return ctrl.Result{}, r.Update(ctx, s)
	}
	var nodes corev1.NodeList
	if err := r.List(ctx, &nodes); err != nil {
		return ctrl.Result{}, err
	}
	before := s.Status.DeepCopy()
	condition := metav1.Condition{Type: Class, Status: metav1.ConditionTrue, Reason: "Ready", ObservedGeneration: s.Generation}
	b, refusal := r.provider.balancerFor(s, nodes.Items)
	var address string
	var err error
	if refusal == nil {
		address, err = r.provider.ensureBalancer(ctx, b)
	}
	if address != "" && (len(before.LoadBalancer.Ingress) != 1 || before.LoadBalancer.Ingress[0].IP != address) {
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: address}}
	}
	if failure := errors.Join(refusal, err); failure != nil {
		condition.Status, condition.Reason, condition.Message = metav1.ConditionFalse, "Failed", failure.Error()
	}
	if meta.SetStatusCondition(&s.Status.Conditions, condition); !equality.Semantic.DeepEqual(before, &s.Status) {
		err = errors.Join(err, r.Status().Update(ctx, s))
	}
	return ctrl.Result{}, err
}

func (r services) release(ctx context.Context, s *corev1.Service) error {
	if !controllerutil.ContainsFinalizer(s, Class) {
		return nil
	}
	if err := r.provider.deleteBalancer(ctx, balancerName(s)); err != nil {
		return err
	}
	if meta.RemoveStatusCondition(&s.Status.Conditions, Class) {
		if err := r.Status().Update(ctx, s); err != nil {
			return client.IgnoreNotFound(err)
		}
	}
	controllerutil.RemoveFinalizer(s, Class)
	return client.IgnoreNotFound(r.Update(ctx, s))
}

// balancerFor returns a Service's balancer, or what the user has to change.
func (p *Provider) balancerFor(s *corev1.Service, nodes []corev1.Node) (balancer, error) {
	b := balancer{
		name: balancerName(s), description: "Wherry's Service " + s.Namespace + "/" + s.Name, address: s.Spec.LoadBalancerIP,
		protocol: string(s.Spec.Ports[0].Protocol), affinity: "NONE", sources: []string{"0.0.0.0/0"}, instances: sets.New[string](),
	}
	if ingress := s.Status.LoadBalancer.Ingress; len(ingress) > 0 {
		b.published = ingress[0].IP
	}
	if s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		return b, errors.New("spec.externalTrafficPolicy Local is not supported by this class")
	}
	for _, port := range s.Spec.Ports {
		if b.ports = append(b.ports, port.Port); port.Protocol != s.Spec.Ports[0].Protocol {
			return b, errors.New("spec.ports must all have one protocol: make a Service for each")
		}
	}
	slices.Sort(b.ports)
	if s.Spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		b.affinity = "CLIENT_IP"
	}
	if ranges := cmp.Or(strings.Join(s.Spec.LoadBalancerSourceRanges, ","), s.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]); ranges != "" {
		b.sources = strings.Fields(strings.ReplaceAll(ranges, ",", " "))
	}
	for i := range nodes {
		if link := p.instanceLink(nodes[i].Spec.ProviderID); link != "" && cluster.IsReady(&nodes[i]) && !metav1.HasLabel(nodes[i].ObjectMeta, corev1.LabelNodeExcludeBalancers) {
			b.instances.Insert(link)
		}
	}
	return b, nil
}
