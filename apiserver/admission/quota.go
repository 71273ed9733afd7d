package admission

import (
	"context"
	"errors"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/resourcequota"
	"k8s.io/apiserver/pkg/endpoints/request"
	quotav1 "k8s.io/apiserver/pkg/quota/v1"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/quota"
)

// quotas charges objects to the ResourceQuotas of their namespace. It comes last in the chain, so that
// nothing is charged which another plugin then refuses.
type quotas struct {
	registry *registry.Registry
	// charger is made on first use, since its work queue ticks for as long as it exists.
	charger func() resourcequota.Evaluator
}

// SetDrainedNotification is how the library tells a plugin when the server has stopped.
func (q *quotas) SetDrainedNotification(stopped <-chan struct{}) {
	const workers = 4
	q.charger = sync.OnceValue(func() resourcequota.Evaluator {
		return resourcequota.NewQuotaEvaluator(q, nil, evaluators{}, nil, nil, workers, stopped)
	})
}

func (q *quotas) ValidateInitialization() error {
	if q.charger == nil {
		return errors.New("quota admission was not told when to stop")
	}
	return nil
}

func (*quotas) Handles(op admission.Operation) bool {
	return op == admission.Create || op == admission.Update
}

func (q *quotas) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	resource := a.GetResource().GroupResource()
	isEvent := resource.Resource == "events" && (resource.Group == "" || resource.Group == "events.k8s.io")
	if a.GetNamespace() == "" || resource == corev1.Resource("namespaces") || isEvent || !quota.For(resource).Handles(a) {
		return nil
	}
	if present, err := registry.Exists[*corev1.ResourceQuota](ctx, q.registry, a.GetNamespace()); !present {
		return err
	}
	return q.charger().Evaluate(a)
}

// GetQuotas and UpdateQuotaStatus serve batches of requests, and so have the context of none.
func (q *quotas) GetQuotas(namespace string) ([]corev1.ResourceQuota, error) {
	stored, err := registry.List[*corev1.ResourceQuota](context.Background(), q.registry, namespace)
	copies := make([]corev1.ResourceQuota, len(stored))
	for i := range stored {
		stored[i].DeepCopyInto(&copies[i])
	}
	return copies, err
}

func (q *quotas) UpdateQuotaStatus(charged *corev1.ResourceQuota) error {
	ctx := request.WithNamespace(context.Background(), charged.Namespace)
	_, err := registry.StoreOf[*corev1.ResourceQuota](q.registry).Rewrite(ctx, charged.Name, false, func(stored *corev1.ResourceQuota) error {
		if stored.ResourceVersion != charged.ResourceVersion {
			return apierrors.NewConflict(corev1.Resource("resourcequotas"), charged.Name, errors.New("the quota changed while it was being charged"))
		}
		stored.Status = charged.Status
		return nil
	})
	return err
}

// evaluators is a registry that needs no entries, since every resource has an evaluator.
type evaluators struct{ quotav1.Registry }

func (evaluators) Get(resource schema.GroupResource) quotav1.Evaluator { return quota.For(resource) }
