// Package machine makes the instance of each Machine, sees it join, and drains and removes it at the end.
package machine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/node"
	"wherry.dev/wherry/internal/cluster"
)

const finalizer = "wherry.dev/machine"

// A Reconciler's client must read Machines, JoinTokens and Secrets from the server, and not from a cache.
type Reconciler struct {
	client.Client
	Providers cloud.Providers
	cloud.Timing
}

// SetupWithManager adds the controller.
func (r *Reconciler) SetupWithManager(m ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(m).
		For(&v1alpha1.Machine{}, builder.WithPredicates(predicate.Or[client.Object](predicate.GenerationChangedPredicate{}, predicate.AnnotationChangedPredicate{}))).
		Watches(&corev1.Node{}, &handler.EnqueueRequestForObject{}, builder.WithPredicates(node.Changes)).
		WithOptions(r.Options()).
		Complete(reconcile.AsReconciler(r.Client, r))
}

// A state is where a pass leaves a machine.
type state struct {
	phase     v1alpha1.MachinePhase
	ready     bool
	message   string
	recheckIn time.Duration
}

// Reconcile takes one machine a step further.
func (r *Reconciler) Reconcile(ctx context.Context, m *v1alpha1.Machine) (ctrl.Result, error) {
	step := r.provide
	if m.DeletionTimestamp != nil {
		if step = r.retire; !controllerutil.ContainsFinalizer(m, finalizer) {
			return ctrl.Result{}, nil
		}
	}
	before := m.Status.DeepCopy()
	now, err := step(ctx, m)
	if errors.Is(err, cloud.ErrPending) {
		now.message, now.recheckIn, err = err.Error(), r.Poll, nil
	} else if err != nil {
		now.message = err.Error()
	}
	if err := errors.Join(err, r.report(ctx, m, before, now)); err != nil {
		return ctrl.Result{}, err
	}
	return ctrl.Result{RequeueAfter: now.recheckIn}, nil
}

func (r *Reconciler) report(ctx context.Context, m *v1alpha1.Machine, before *v1alpha1.MachineStatus, now state) error {
	if now.phase != "" {
		m.Status.Phase = now.phase
	} else if m.Status.Phase == "" {
		m.Status.Phase = v1alpha1.MachineProvisioning
	}
	ready := metav1.Condition{Type: v1alpha1.ReadyCondition, Status: metav1.ConditionFalse, Reason: string(m.Status.Phase), Message: now.message}
	if now.ready {
		ready.Status = metav1.ConditionTrue
	}
	if meta.SetStatusCondition(&m.Status.Conditions, ready); equality.Semantic.DeepEqual(before, &m.Status) {
		return nil
	}
	// This is the only writer, and what it has learnt must not be lost to an edit of the metadata.
	stored := m.DeepCopy()
	stored.Status = *before
	return client.IgnoreNotFound(r.Status().Patch(ctx, m, client.MergeFrom(stored)))
}

func (r *Reconciler) provide(ctx context.Context, m *v1alpha1.Machine) (state, error) {
	if m.Status.Phase == v1alpha1.MachineLost {
		return lost, nil
	}
	maker, err := r.Providers.MakerOf(m.Spec)
	if err != nil {
		return state{message: err.Error()}, nil
	}
	if err := metavalidation.ValidateLabels(m.Spec.Labels, field.NewPath("spec", "labels")).ToAggregate(); err != nil {
		return state{message: err.Error()}, nil
	}
	own, err := r.ownNode(ctx, m)
	if err != nil {
		return state{}, err
	}
	if own == nil && m.Status.ProviderID != "" {
		if _, err := maker.Get(ctx, m.Status.ProviderID); errors.Is(err, cloud.ErrGone) {
			return lost, r.revokeToken(ctx, m)
		} else if err != nil {
			return state{}, fmt.Errorf("cannot tell whether the machine exists: %w", err)
		}
	}
	switch provisioned := m.Status.Provisioned; {
	case provisioned == nil:
	case m.Spec.Role == v1alpha1.RoleNewCluster:
		// It never joins, so this is the provider's time to tidy up.
		if time.Since(provisioned.Time) < r.Settle {
			if now, err := r.provision(ctx, m, maker, false); err != nil || now.phase != v1alpha1.MachineBooting {
				return now, err
			}
		}
		return state{phase: v1alpha1.MachineRunning, ready: true, message: "It runs a cluster of its own", recheckIn: r.Watch}, nil
	case own != nil:
		return r.welcome(ctx, m, own)
	case m.Status.Joined:
		return state{phase: v1alpha1.MachineFailed, message: "Its Node was deleted", recheckIn: r.Watch}, nil
	case time.Since(provisioned.Time) > r.Join && !r.nameIsTaken(ctx, m):
		// A node of its name could be its own, whose token has been cleared away and which is yet to be identified.
		message := fmt.Sprintf("It did not join within %s: see journalctl -u wherry on it", r.Join)
		return state{phase: v1alpha1.MachineFailed, message: message, recheckIn: r.Watch}, r.revokeToken(ctx, m)
	}
	return r.provision(ctx, m, maker, own != nil)
}

var lost = state{phase: v1alpha1.MachineLost, message: "The provider says that it is gone"}

func (r *Reconciler) nameIsTaken(ctx context.Context, m *v1alpha1.Machine) bool {
	return r.Get(ctx, client.ObjectKeyFromObject(m), &corev1.Node{}) == nil
}

// provision goes on until the machine joins, so that a provider can tidy up what its own lag hid from it.
func (r *Reconciler) provision(ctx context.Context, m *v1alpha1.Machine, maker cloud.Maker, joined bool) (state, error) {
	if !joined && m.Spec.Role != v1alpha1.RoleNewCluster && r.nameIsTaken(ctx, m) {
		return state{message: "Another host is the node of that name", recheckIn: r.Watch}, nil
	}
	if controllerutil.AddFinalizer(m, finalizer) {
		if err := r.Update(ctx, m); err != nil {
			return state{}, err
		}
	}
	order, err := r.order(ctx, m)
	if err != nil {
		return state{}, fmt.Errorf("making its token: %w", err)
	}
	instance, err := maker.Ensure(ctx, order)
	if instance.ProviderID != "" {
		m.Status.ProviderID, m.Status.Zone, m.Status.Addresses = instance.ProviderID, instance.Zone, instance.Addresses
	}
	switch {
	case errors.Is(err, cloud.ErrGone):
		return lost, r.revokeToken(ctx, m)
	case errors.Is(err, cloud.ErrFailed) && !joined:
		return state{phase: v1alpha1.MachineFailed, message: err.Error(), recheckIn: r.Watch}, nil
	case err != nil && !errors.Is(err, cloud.ErrFailed):
		return state{}, err
	case m.Spec.Role == v1alpha1.RoleNewCluster && len(instance.Addresses) == 0:
		return state{}, cloud.Pending("its address")
	case m.Status.Provisioned == nil:
		m.Status.Provisioned = new(metav1.Now())
		return state{phase: v1alpha1.MachineBooting, recheckIn: r.Poll}, nil
	}
	return state{phase: v1alpha1.MachineBooting, recheckIn: r.Watch}, nil
}

// nodeLabels are those that a machine gives its node.
func nodeLabels(m *v1alpha1.Machine) labels.Set {
	if pool := m.Labels[v1alpha1.PoolLabel]; pool != "" {
		return labels.Merge(m.Spec.Labels, labels.Set{v1alpha1.PoolLabel: pool})
	}
	return m.Spec.Labels
}

// welcome ties a node that has joined to its machine. From then on the node's own controller watches the instance.
func (r *Reconciler) welcome(ctx context.Context, m *v1alpha1.Machine, own *corev1.Node) (state, error) {
	if !m.Status.Joined {
		labelled := own.DeepCopy()
		labelled.Spec.ProviderID = m.Status.ProviderID
		labelled.Labels = labels.Merge(own.Labels, nodeLabels(m))
		if err := r.Patch(ctx, labelled, client.MergeFrom(own)); err != nil {
			return state{}, err
		}
		m.Status.Joined = true
	}
	// Until it is ready it may need its token still, to finish a join that was cut short.
	switch {
	case cluster.IsReady(own):
	case m.Status.Phase == v1alpha1.MachineRunning:
		return state{phase: v1alpha1.MachineRunning, message: "Its node is not ready"}, nil
	case time.Since(m.Status.Provisioned.Time) > r.Join:
		return state{phase: v1alpha1.MachineFailed, message: fmt.Sprintf("Its node was not ready within %s: see journalctl -u wherry on it", r.Join)}, nil
	default:
		return state{phase: v1alpha1.MachineBooting, message: "Its node is not ready yet", recheckIn: r.Watch}, nil
	}
	m.Status.Addresses = slices.DeleteFunc(slices.Clone(own.Status.Addresses), func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeHostName })
	return state{phase: v1alpha1.MachineRunning, ready: true}, r.revokeToken(ctx, m)
}
