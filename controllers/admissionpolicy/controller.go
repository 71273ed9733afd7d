// Package admissionpolicy checks the expressions of each ValidatingAdmissionPolicy against the schemas of
// the kinds that it matches, and reports mistakes in its status.
package admissionpolicy

import (
	"context"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apiserver/pkg/admission/plugin/policy/validating"
	"k8s.io/apiserver/pkg/cel/openapi/resolver"
	"k8s.io/client-go/discovery"

	"wherry.dev/wherry/controllers/internal/control"
)

type policy = admissionv1.ValidatingAdmissionPolicy

// Add adds the controller.
func Add(m *control.Manager) {
	client, err := discovery.NewDiscoveryClientForConfigAndClient(m.Config, m.HTTPClient)
	m.Check("connecting to discovery", err)
	checker := &validating.TypeChecker{SchemaResolver: &resolver.ClientDiscoveryResolver{Discovery: client}, RestMapper: m.Kinds.Mapper}
	control.For(m, "admission-policy", m.Cache[*policy](), func(ctx context.Context, p *policy) (time.Duration, error) {
		if p.Status.ObservedGeneration == p.Generation {
			return 0, nil
		}
		return 0, m.ChangeStatus(ctx, p, func(p *policy) {
			p.Status.ObservedGeneration, p.Status.TypeChecking = p.Generation, &admissionv1.TypeChecking{ExpressionWarnings: checker.Check(p)}
		})
	})
}
