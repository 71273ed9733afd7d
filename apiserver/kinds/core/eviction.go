package core

import (
	"context"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/util/dryrun"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/podinfo"
)

// maxDisruptedPods bounds the list of evictions that a budget's controller has yet to see.
const maxDisruptedPods = 2000

type evictor struct {
	registry *registry.Registry
	pods     *registry.Store[*corev1.Pod]
}

func addEviction(v *registry.Version, pods *registry.Store[*corev1.Pod]) {
	v.Know(policyv1.AddToScheme)
	e := evictor{registry: v.Registry, pods: pods}
	registry.AddAction(v, registry.Action[*policyv1.Eviction]{
		Path: "pods/eviction",
		Do: func(ctx context.Context, eviction *policyv1.Eviction, create *metav1.CreateOptions) (runtime.Object, error) {
			options := ptr.Deref(eviction.DeleteOptions, metav1.DeleteOptions{})
			if len(options.DryRun) == 0 {
				options.DryRun = create.DryRun
			}
			attempts := wait.Backoff{Steps: 10, Duration: 10 * time.Millisecond, Jitter: 1}
			return created(), retry.RetryOnConflict(attempts, func() error { return e.evict(ctx, eviction.Name, *options.DeepCopy()) })
		},
	})
}

func (e evictor) evict(ctx context.Context, name string, options metav1.DeleteOptions) error {
	pod, err := registry.Get[*corev1.Pod](ctx, e.registry, request.NamespaceValue(ctx), name)
	if err != nil {
		return err
	}
	registry.DefaultPtr(&options.Preconditions, metav1.Preconditions{})
	if uid := options.Preconditions.UID; uid != nil && *uid != pod.UID {
		return apierrors.NewConflict(corev1.Resource("pods"), name, fmt.Errorf("the pod's UID is %s, not %s", pod.UID, *uid))
	}
	options.Preconditions.UID = &pod.UID
	dryRun := dryrun.IsDryRun(options.DryRun)

	charged, err := e.charge(ctx, pod, dryRun)
	if err != nil {
		return err
	}
	if _, err := e.pods.Rewrite(ctx, name, dryRun, func(current *corev1.Pod) error {
		// A pod that went free because it was not serving may have begun to since.
		if current.UID != pod.UID || (!charged && current.ResourceVersion != pod.ResourceVersion) {
			return apierrors.NewConflict(corev1.Resource("pods"), name, fmt.Errorf("the pod changed during its eviction"))
		}
		setPodCondition(current, corev1.PodCondition{
			Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: "EvictionByEvictionAPI", Message: "Eviction API: evicting",
		})
		return nil
	}); err != nil {
		return err
	}
	_, _, err = e.pods.Delete(ctx, name, rest.ValidateAllObjectFunc, &options)
	return err
}

// charge takes one disruption from the budget that guards a pod, and reports whether it had to.
func (e evictor) charge(ctx context.Context, pod *corev1.Pod, dryRun bool) (bool, error) {
	if podinfo.Ended(pod) || pod.Status.Phase == corev1.PodPending || pod.DeletionTimestamp != nil {
		return false, nil
	}
	budget, err := e.budgetOf(ctx, pod)
	if budget == nil || (!podIs(pod, corev1.PodReady) && unhealthyMayGo(budget)) {
		return false, err
	}
	_, err = registry.StoreOf[*policyv1.PodDisruptionBudget](e.registry).Rewrite(ctx, budget.Name, dryRun, func(budget *policyv1.PodDisruptionBudget) error {
		status := &budget.Status
		switch {
		case status.ObservedGeneration < budget.Generation, len(status.DisruptedPods) >= maxDisruptedPods:
			return violation(10, fmt.Sprintf("The disruption budget %s is still being processed by the server.", budget.Name))
		case status.DisruptionsAllowed <= 0:
			return violation(0, fmt.Sprintf("The disruption budget %s needs %d healthy pods and has %d currently", budget.Name, status.DesiredHealthy, status.CurrentHealthy))
		}
		status.DisruptionsAllowed--
		if status.DisruptedPods == nil {
			status.DisruptedPods = map[string]metav1.Time{}
		}
		status.DisruptedPods[pod.Name] = metav1.Now()
		return nil
	})
	return true, err
}

func (e evictor) budgetOf(ctx context.Context, pod *corev1.Pod) (*policyv1.PodDisruptionBudget, error) {
	budgets, err := registry.List[*policyv1.PodDisruptionBudget](ctx, e.registry, pod.Namespace)
	if err != nil {
		return nil, err
	}
	var found *policyv1.PodDisruptionBudget
	for _, budget := range budgets {
		if selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector); err != nil || !selector.Matches(labels.Set(pod.Labels)) {
			continue
		}
		if found != nil {
			return nil, &apierrors.StatusError{ErrStatus: metav1.Status{
				Status: metav1.StatusFailure, Code: http.StatusInternalServerError,
				Message: fmt.Sprintf("the pod has more than one PodDisruptionBudget (%s and %s), which eviction does not support", found.Name, budget.Name),
			}}
		}
		found = budget
	}
	return found, nil
}

func unhealthyMayGo(budget *policyv1.PodDisruptionBudget) bool {
	policy := ptr.Deref(budget.Spec.UnhealthyPodEvictionPolicy, policyv1.IfHealthyBudget)
	return policy == policyv1.AlwaysAllow || (budget.Status.DesiredHealthy > 0 && budget.Status.CurrentHealthy >= budget.Status.DesiredHealthy)
}

func violation(retryAfter int, cause string) error {
	err := apierrors.NewTooManyRequests("Cannot evict pod as it would violate the pod's disruption budget.", retryAfter)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: cause}}
	return err
}
