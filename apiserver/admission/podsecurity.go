package admission

import (
	"context"
	"fmt"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/warning"
	podsecurity "k8s.io/pod-security-admission/admission"
	"k8s.io/pod-security-admission/admission/api/load"
	"k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/metrics"
	"k8s.io/pod-security-admission/policy"

	"wherry.dev/wherry/apiserver/registry"
)

// newPodSecurity enforces the Pod Security Standards that a namespace's labels ask for.
func newPodSecurity(r *registry.Registry) (step, error) {
	config, err := load.LoadFromData(nil)
	if err != nil {
		return nil, fmt.Errorf("loading the defaults of Pod Security: %w", err)
	}
	evaluator, err := policy.NewEvaluator(policy.DefaultChecks(), nil)
	if err != nil {
		return nil, fmt.Errorf("loading the checks of Pod Security: %w", err)
	}
	judge := &podsecurity.Admission{
		Configuration: config, Evaluator: evaluator, Metrics: metrics.NewPrometheusRecorder(api.GetAPIVersion()),
		PodSpecExtractor: podsecurity.DefaultPodSpecExtractor{}, NamespaceGetter: podSecurityReader{r}, PodLister: podSecurityReader{r},
	}
	if err := judge.CompleteConfiguration(); err != nil {
		return nil, fmt.Errorf("configuring Pod Security: %w", err)
	}
	return func(ctx context.Context, a admission.Attributes) error {
		resource := a.GetResource().GroupResource()
		writes := a.GetOperation() == admission.Create || a.GetOperation() == admission.Update
		if !writes || (resource != corev1.Resource("namespaces") && !judge.PodSpecExtractor.HasPodSpec(resource)) {
			return nil
		}
		verdict := judge.Validate(ctx, &api.AttributesRecord{
			Name: a.GetName(), Namespace: a.GetNamespace(), Kind: a.GetKind(), Resource: a.GetResource(), Subresource: a.GetSubresource(),
			Operation: admissionv1.Operation(a.GetOperation()), Object: a.GetObject(), OldObject: a.GetOldObject(), Username: a.GetUserInfo().GetName(),
		})
		for _, text := range verdict.Warnings {
			warning.AddWarning(ctx, "", text)
		}
		for key, value := range verdict.AuditAnnotations {
			audit.AddAuditAnnotation(ctx, "pod-security.kubernetes.io/"+key, value)
		}
		if verdict.Allowed {
			return nil
		}
		return &apierrors.StatusError{ErrStatus: *verdict.Result}
	}, nil
}

type podSecurityReader struct{ registry *registry.Registry }

func (r podSecurityReader) GetNamespace(ctx context.Context, name string) (*corev1.Namespace, error) {
	return registry.Get[*corev1.Namespace](ctx, r.registry, "", name)
}

func (r podSecurityReader) ListPods(ctx context.Context, namespace string) ([]*corev1.Pod, error) {
	return registry.List[*corev1.Pod](ctx, r.registry, namespace)
}
