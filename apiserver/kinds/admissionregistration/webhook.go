// Package admissionregistration declares the kinds that configure admission: webhooks and policies.
package admissionregistration

import (
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	plugincel "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/util/webhook"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var category = []string{"api-extensions"}

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(admissionv1.SchemeGroupVersion, admissionv1.AddToScheme)
	registry.Add(v, webhooksKind("validatingwebhookconfigurations", validatingHooks))
	registry.Add(v, webhooksKind("mutatingwebhookconfigurations", mutatingHooks))
	registry.Add(v, validatingPolicyKind)
	registry.Add(v, validatingBindingKind)
	registry.Add(v, mutatingPolicyKind)
	registry.Add(v, mutatingBindingKind)
}

// A hook points at the fields of a mutating or a validating webhook, which are different types.
type hook struct {
	name                              string
	client                            admissionv1.WebhookClientConfig
	rules                             []admissionv1.RuleWithOperations
	failurePolicy                     **admissionv1.FailurePolicyType
	matchPolicy                       **admissionv1.MatchPolicyType
	namespaceSelector, objectSelector **metav1.LabelSelector
	timeout                           **int32
	sideEffects                       *admissionv1.SideEffectClass
	reviewVersions                    []string
	conditions                        []admissionv1.MatchCondition
	// reinvocation is nil for a validating webhook.
	reinvocation **admissionv1.ReinvocationPolicyType
}

func validatingHooks(c *admissionv1.ValidatingWebhookConfiguration) (hooks []hook) {
	for i := range c.Webhooks {
		w := &c.Webhooks[i]
		hooks = append(hooks, hook{w.Name, w.ClientConfig, w.Rules, &w.FailurePolicy, &w.MatchPolicy, &w.NamespaceSelector,
			&w.ObjectSelector, &w.TimeoutSeconds, w.SideEffects, w.AdmissionReviewVersions, w.MatchConditions, nil})
	}
	return hooks
}

func mutatingHooks(c *admissionv1.MutatingWebhookConfiguration) (hooks []hook) {
	for i := range c.Webhooks {
		w := &c.Webhooks[i]
		hooks = append(hooks, hook{w.Name, w.ClientConfig, w.Rules, &w.FailurePolicy, &w.MatchPolicy, &w.NamespaceSelector,
			&w.ObjectSelector, &w.TimeoutSeconds, w.SideEffects, w.AdmissionReviewVersions, w.MatchConditions, &w.ReinvocationPolicy})
	}
	return hooks
}

func webhooksKind[T registry.Object](resource string, hooksOf func(T) []hook) registry.Kind[T] {
	return registry.Kind[T]{
		Resource: resource, Categories: category, ClusterScoped: true, Generation: true, ConditionalUpdate: true,
		Default: func(config T) {
			for _, h := range hooksOf(config) {
				h.setDefaults()
			}
		},
		Validate: func(f check.Field, config T) {
			names := sets.New[string]()
			f.At("webhooks").Each(hooksOf(config), func(f check.Field, h *hook) {
				f.At("name").Unique(names, h.name)
				h.validate(f)
			})
		},
		Row: func(config T) table.Row {
			return table.Row{table.Name(config), table.Number("Webhooks", len(hooksOf(config))), table.Age(config)}
		},
	}
}

func (h hook) setDefaults() {
	registry.DefaultPtr(h.failurePolicy, admissionv1.Fail)
	registry.DefaultPtr(h.matchPolicy, admissionv1.Equivalent)
	registry.DefaultPtr(h.namespaceSelector, metav1.LabelSelector{})
	registry.DefaultPtr(h.objectSelector, metav1.LabelSelector{})
	registry.DefaultPtr(h.timeout, 10)
	if h.reinvocation != nil {
		registry.DefaultPtr(h.reinvocation, admissionv1.NeverReinvocationPolicy)
	}
	if h.client.Service != nil {
		registry.DefaultPtr(&h.client.Service.Port, 443)
	}
	for i := range h.rules {
		registry.DefaultPtr(&h.rules[i].Scope, admissionv1.AllScopes)
	}
}

func (h hook) validate(f check.Field) {
	f.Add(validation.IsFullyQualifiedName(f.At("name").Path(), h.name)...)
	f.At("rules").Each(h.rules, validateRule)
	validateFailurePolicy(f, *h.failurePolicy)
	validateMatching(f, *h.matchPolicy, *h.namespaceSelector, *h.objectSelector)
	f.At("timeoutSeconds").Between(*h.timeout, 1, 30)
	if f.At("sideEffects").Require(h.sideEffects != nil) {
		f.At("sideEffects").Enum(*h.sideEffects, admissionv1.SideEffectClassNone, admissionv1.SideEffectClassNoneOnDryRun)
	}
	if h.reinvocation != nil {
		f.At("reinvocationPolicy").OptionalEnum(*h.reinvocation, admissionv1.NeverReinvocationPolicy, admissionv1.IfNeededReinvocationPolicy)
	}
	if f := f.At("admissionReviewVersions"); f.Require(len(h.reviewVersions) > 0) {
		f.Distinct(h.reviewVersions)
		f.Want(slices.Contains(h.reviewVersions, "v1") || slices.Contains(h.reviewVersions, "v1beta1"), h.reviewVersions, "must include at least one of v1, v1beta1")
	}
	if len(h.conditions) > 0 {
		newCompiler(f, plugincel.OptionalVariableDeclarations{HasAuthorizer: true}).conditions(f, h.conditions)
	}

	switch f, service := f.At("clientConfig"), h.client.Service; {
	case (h.client.URL == nil) == (service == nil):
		f.Missing("exactly one of url or service is required")
	case service == nil:
		f.Add(webhook.ValidateWebhookURL(f.At("url").Path(), *h.client.URL, true)...)
	default:
		f.Add(webhook.ValidateWebhookService(f.At("service").Path(), service.Namespace, service.Name, service.Path, *service.Port)...)
	}
}

func validateFailurePolicy(f check.Field, policy *admissionv1.FailurePolicyType) {
	f.At("failurePolicy").OptionalEnum(policy, admissionv1.Fail, admissionv1.Ignore)
}

func validateMatching(f check.Field, policy *admissionv1.MatchPolicyType, namespaces, objects *metav1.LabelSelector) {
	f.At("matchPolicy").OptionalEnum(policy, admissionv1.Equivalent, admissionv1.Exact)
	f.At("namespaceSelector").Selector(namespaces)
	f.At("objectSelector").Selector(objects)
}

func validateRule(f check.Field, rule *admissionv1.RuleWithOperations) {
	var operations []string
	f.At("operations").Each(rule.Operations, func(f check.Field, operation *admissionv1.OperationType) {
		f.Enum(*operation, admissionv1.OperationAll, admissionv1.Create, admissionv1.Update, admissionv1.Delete, admissionv1.Connect)
		operations = append(operations, string(*operation))
	})
	f.At("operations").Matchers(operations)
	f.At("apiGroups").Matchers(rule.APIGroups)
	f.At("apiVersions").Matchers(rule.APIVersions)
	f.At("resources").Require(len(rule.Resources) > 0)
	named := func(f check.Field, name *string) { f.Require(*name != "") }
	f.At("apiVersions").Each(rule.APIVersions, named)
	f.At("resources").Each(rule.Resources, named)
	f.At("scope").OptionalEnum(rule.Scope, admissionv1.AllScopes, admissionv1.ClusterScope, admissionv1.NamespacedScope)
}
