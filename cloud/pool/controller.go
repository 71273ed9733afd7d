// Package pool keeps the Machines of each MachinePool.
package pool

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/machine"
	"wherry.dev/wherry/internal/cluster"
)

// A Reconciler's client must read Machines and MachinePools from the server, and not from a cache.
type Reconciler struct {
	client.Client
	cloud.Timing

	// emptySince holds, for each pool, when its machines were first seen empty. A restart only delays shrinking.
	emptySince map[types.UID]map[string]time.Time
	// samples holds a node of each pool, also once it has none. Else a pool would grow again and again for a pod
	// that its nodes have proved too small for.
	samples map[types.UID]sample
}

// A sample is a node, and the template that it was made from.
type sample struct {
	template v1alpha1.MachineSpec
	node     *corev1.Node
}

// SetupWithManager adds the controller, with one worker.
func (r *Reconciler) SetupWithManager(m ctrl.Manager) error {
	r.emptySince, r.samples = map[types.UID]map[string]time.Time{}, map[types.UID]sample{}
	everyPool := handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, _ client.Object) (requests []reconcile.Request) {
		var pools v1alpha1.MachinePoolList
		_ = m.GetCache().List(ctx, &pools) // The next periodic pass makes up for it.
		for _, pool := range pools.Items {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&pool)})
		}
		return requests
	})
	stuck := predicate.NewPredicateFuncs(func(pod client.Object) bool { return isUnschedulable(pod.(*corev1.Pod)) })
	return ctrl.NewControllerManagedBy(m).For(&v1alpha1.MachinePool{}).Owns(&v1alpha1.Machine{}).
		Watches(&corev1.Pod{}, everyPool, builder.WithPredicates(stuck)).
		Watches(&corev1.PersistentVolume{}, everyPool).
		Complete(reconcile.AsReconciler(r.Client, r))
}

// A world is what one pass has observed.
type world struct {
	pools    v1alpha1.MachinePoolList
	machines v1alpha1.MachineList
	nodes    corev1.NodeList
	pods     corev1.PodList
	volumes  corev1.PersistentVolumeList
}

// Reconcile takes one pool a step further.
func (r *Reconciler) Reconcile(ctx context.Context, pool *v1alpha1.MachinePool) (ctrl.Result, error) {
	if pool.DeletionTimestamp != nil {
		return ctrl.Result{}, nil
	}
	var w world
	for _, list := range []client.ObjectList{&w.pools, &w.machines, &w.nodes, &w.pods, &w.volumes} {
		if err := r.List(ctx, list, client.UnsafeDisableDeepCopy); err != nil {
			return ctrl.Result{}, err
		}
	}
	members := r.members(pool, &w)
	var result ctrl.Result
	if pool.Spec.Autoscale != nil {
		if err := r.autoscale(ctx, pool, &w, members); err != nil {
			return result, err
		}
		result.RequeueAfter = r.Watch
	}
	err := r.apply(ctx, pool, &w, decide(int(pool.Spec.Replicas), members))
	if err := errors.Join(err, r.report(ctx, pool, members, err)); err != nil {
		return ctrl.Result{}, err
	}
	return result, nil
}

func (r *Reconciler) members(pool *v1alpha1.MachinePool, w *world) (members []member) {
	for i := range w.machines.Items {
		m := &w.machines.Items[i]
		if !metav1.IsControlledBy(m, pool) {
			continue
		}
		next := member{
			name: m.Name, current: equality.Semantic.DeepEqual(m.Spec, pool.Spec.Template), deleting: m.DeletionTimestamp != nil,
			broken:  m.Status.Phase == v1alpha1.MachineLost || m.Status.Phase == v1alpha1.MachineFailed,
			booting: m.Status.Phase != v1alpha1.MachineRunning, tenants: len(machine.Tenants(w.pods.Items, m.Name)),
		}
		var node *corev1.Node
		if i := slices.IndexFunc(w.nodes.Items, func(n corev1.Node) bool { return n.Name == m.Name }); i >= 0 && m.Status.Joined {
			node = &w.nodes.Items[i]
			if next.ready, next.cordoned = cluster.IsReady(node), node.Spec.Unschedulable; next.current && next.ready {
				r.samples[pool.UID] = sample{m.Spec, node}
			}
		}
		next.holds = machine.Holds(m, node, w.volumes.Items)
		if ready := meta.FindStatusCondition(m.Status.Conditions, v1alpha1.ReadyCondition); ready != nil {
			next.booting, next.trouble = next.booting || time.Since(ready.LastTransitionTime.Time) < 2*r.Poll, ready.Message
		}
		members = append(members, next)
	}
	return members
}

func (r *Reconciler) blank(pool *v1alpha1.MachinePool) *corev1.Node {
	if known := r.samples[pool.UID]; equality.Semantic.DeepEqual(known.template, pool.Spec.Template) {
		return blankNode(pool, known.node)
	}
	return blankNode(pool, nil)
}

func (r *Reconciler) autoscale(ctx context.Context, pool *v1alpha1.MachinePool, w *world, members []member) error {
	needed := nodesFor(waitingFor(pool, w.pools.Items, r.blank, w.pods.Items), r.blank(pool))
	empty := map[string]time.Time{}
	for i, m := range members {
		if m.live() && m.ready && m.tenants == 0 && m.holds == "" {
			if empty[m.name] = r.emptySince[pool.UID][m.name]; empty[m.name].IsZero() {
				empty[m.name] = time.Now()
			}
			members[i].idle = time.Since(empty[m.name]) >= time.Duration(pool.Spec.Autoscale.EmptySeconds)*time.Second
		}
	}
	r.emptySince[pool.UID] = empty
	replicas := int32(resize(int(pool.Spec.Replicas), *pool.Spec.Autoscale, members, needed))
	if replicas == pool.Spec.Replicas {
		return nil
	}
	ctrl.LoggerFrom(ctx).Info("Resizing", "from", pool.Spec.Replicas, "to", replicas)
	pool.Spec.Replicas = replicas
	return r.Update(ctx, pool)
}

func (r *Reconciler) apply(ctx context.Context, pool *v1alpha1.MachinePool, w *world, p plan) error {
	taken := sets.New[string]()
	for i := range w.machines.Items {
		m := &w.machines.Items[i]
		if taken.Insert(m.Name); slices.Contains(p.Delete, m.Name) {
			if err := r.Delete(ctx, m, client.Preconditions{UID: &m.UID}); client.IgnoreNotFound(err) != nil {
				return err
			}
		}
	}
	// A volume of an earlier node would be looked for on a new one of the same name.
	for _, volume := range w.volumes.Items {
		taken.Insert(volume.Labels[cluster.VolumeNodeLabel])
	}
	for _, node := range w.nodes.Items {
		taken.Insert(node.Name)
	}
	template, err := json.Marshal(pool.Spec.Template)
	if err != nil {
		return err
	}
	hash := sha256.Sum256(template)
	// The names follow from what exists, so a request that is repeated cannot make a second machine.
	for number := 1; p.Create > 0; number++ {
		name := fmt.Sprintf("%s-%x-%d", pool.Name, hash[:2], number)
		if taken.Has(name) {
			continue
		}
		m := &v1alpha1.Machine{Name: name, Labels: map[string]string{v1alpha1.PoolLabel: pool.Name}, Spec: pool.Spec.Template}
		if err := errors.Join(controllerutil.SetControllerReference(pool, m, r.Scheme()), r.Create(ctx, m)); err != nil {
			return fmt.Errorf("creating machine %s: %w", name, err)
		}
		p.Create--
	}
	return nil
}

func (r *Reconciler) report(ctx context.Context, pool *v1alpha1.MachinePool, members []member, failure error) error {
	before, s, want := pool.Status.DeepCopy(), &pool.Status, pool.Spec.Replicas
	s.Selector = v1alpha1.PoolLabel + "=" + pool.Name
	s.Replicas = int32(count(members, member.live))
	s.ReadyReplicas = int32(count(members, func(m member) bool { return m.live() && m.ready }))
	s.UpdatedReplicas = int32(count(members, func(m member) bool { return m.live() && m.current }))
	var kept []string
	for _, m := range members {
		if m.holds != "" && (!m.live() || !m.current || s.Replicas > want) {
			kept = append(kept, m.name+" stays, since it holds "+m.holds)
		}
	}
	ready := metav1.Condition{Type: v1alpha1.ReadyCondition, Status: metav1.ConditionFalse, ObservedGeneration: pool.Generation, Reason: "Changing"}
	switch ready.Message = strings.Join(kept[:min(len(kept), 3)], "; "); {
	case failure != nil:
		ready.Reason, ready.Message = "Failed", failure.Error()
	case s.Replicas == want && s.ReadyReplicas == want && s.UpdatedReplicas == want:
		ready.Status, ready.Reason = metav1.ConditionTrue, "AsDesired"
	case len(kept) > 0:
		ready.Reason = "HoldsData"
	default:
		if i := slices.IndexFunc(members, func(m member) bool { return m.trouble != "" }); i >= 0 {
			ready.Message = members[i].name + ": " + members[i].trouble
		}
	}
	if meta.SetStatusCondition(&s.Conditions, ready); equality.Semantic.DeepEqual(before, s) {
		return nil
	}
	return r.Status().Update(ctx, pool)
}
