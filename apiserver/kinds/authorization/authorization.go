// Package authorization serves the API by which clients ask what someone may do.
package authorization

import (
	"context"

	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"

	"wherry.dev/wherry/apiserver/authz"
	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/internal/cluster"
)

// Install declares the group.
func Install(r *registry.Registry, decider authorizer.Authorizer, rbac *authz.RBAC) {
	v := r.AddVersion(authorizationv1.SchemeGroupVersion, authorizationv1.AddToScheme)
	registry.AddAction(v, registry.Action[*authorizationv1.SubjectAccessReview]{
		Path: "subjectaccessreviews", ClusterScoped: true,
		Validate: func(f check.Field, review *authorizationv1.SubjectAccessReview) { validateSubjectSpec(f, review.Spec) },
		Do: func(ctx context.Context, review *authorizationv1.SubjectAccessReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			review.Status = decide(ctx, decider, subject(review.Spec), review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
			return review, nil
		},
	})
	registry.AddAction(v, registry.Action[*authorizationv1.LocalSubjectAccessReview]{
		Path: "localsubjectaccessreviews",
		Validate: func(f check.Field, review *authorizationv1.LocalSubjectAccessReview) {
			validateSubjectSpec(f, review.Spec)
			resource := review.Spec.ResourceAttributes
			f.At("spec", "resourceAttributes", "namespace").Want(resource != nil && resource.Namespace == review.Namespace, resource, "must match metadata.namespace")
		},
		Do: func(ctx context.Context, review *authorizationv1.LocalSubjectAccessReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			review.Status = decide(ctx, decider, subject(review.Spec), review.Spec.ResourceAttributes, nil)
			return review, nil
		},
	})
	registry.AddAction(v, registry.Action[*authorizationv1.SelfSubjectAccessReview]{
		Path: "selfsubjectaccessreviews", ClusterScoped: true,
		Validate: func(f check.Field, review *authorizationv1.SelfSubjectAccessReview) {
			validateQuestion(f, review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
		},
		Do: func(ctx context.Context, review *authorizationv1.SelfSubjectAccessReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			caller, _ := request.UserFrom(ctx)
			review.Status = decide(ctx, decider, caller, review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
			return review, nil
		},
	})
	registry.AddAction(v, registry.Action[*authorizationv1.SelfSubjectRulesReview]{
		Path: "selfsubjectrulesreviews", ClusterScoped: true,
		Do: func(ctx context.Context, review *authorizationv1.SelfSubjectRulesReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			if review.Spec.Namespace == "" {
				return nil, apierrors.NewBadRequest("no namespace on request")
			}
			caller, _ := request.UserFrom(ctx)
			review.Status = listRules(rbac, caller, review.Spec.Namespace)
			return review, nil
		},
	})
}

func validateQuestion(f check.Field, resource *authorizationv1.ResourceAttributes, other *authorizationv1.NonResourceAttributes) {
	f.At("spec", "resourceAttributes").Want((resource == nil) != (other == nil), resource, "exactly one of nonResourceAttributes or resourceAttributes must be specified")
}

func validateSubjectSpec(f check.Field, spec authorizationv1.SubjectAccessReviewSpec) {
	validateQuestion(f, spec.ResourceAttributes, spec.NonResourceAttributes)
	f.At("spec", "user").Want(spec.User != "" || len(spec.Groups) > 0, spec.User, "at least one of user or group must be specified")
}

func subject(spec authorizationv1.SubjectAccessReviewSpec) user.Info {
	info := &user.DefaultInfo{Name: spec.User, UID: spec.UID, Groups: spec.Groups, Extra: map[string][]string{}}
	for key, values := range spec.Extra {
		info.Extra[key] = values
	}
	return info
}

func decide(ctx context.Context, decider authorizer.Authorizer, who user.Info,
	resource *authorizationv1.ResourceAttributes, other *authorizationv1.NonResourceAttributes) authorizationv1.SubjectAccessReviewStatus {
	var question authorizer.AttributesRecord
	if resource != nil {
		question = authorizer.AttributesRecord{
			User: who, ResourceRequest: true, Verb: resource.Verb, Namespace: resource.Namespace, APIGroup: resource.Group, APIVersion: resource.Version,
			Resource: resource.Resource, Subresource: resource.Subresource, Name: resource.Name, FieldSelectorRequirements: equalities(resource.FieldSelector),
		}
	} else {
		question = authorizer.AttributesRecord{User: who, Verb: other.Verb, Path: other.Path}
	}
	decision, reason, err := decider.Authorize(ctx, question)
	status := authorizationv1.SubjectAccessReviewStatus{Allowed: decision == authorizer.DecisionAllow, Denied: decision == authorizer.DecisionDeny, Reason: reason}
	if err != nil {
		status.EvaluationError = err.Error()
	}
	return status
}

// equalities returns the parts of a selector that can matter to a decision. Leaving out the others
// only makes the question broader.
func equalities(selector *authorizationv1.FieldSelectorAttributes) fields.Requirements {
	if selector == nil {
		return nil
	}
	var requirements fields.Requirements
	if parsed, err := fields.ParseSelector(selector.RawSelector); err == nil {
		requirements = parsed.Requirements()
	}
	for _, r := range selector.Requirements {
		if r.Operator == metav1.FieldSelectorOpIn && len(r.Values) == 1 {
			requirements = append(requirements, fields.Requirement{Field: r.Key, Operator: selection.Equals, Value: r.Values[0]})
		}
	}
	return requirements
}

func listRules(rbac *authz.RBAC, who user.Info, namespace string) authorizationv1.SubjectRulesReviewStatus {
	status := authorizationv1.SubjectRulesReviewStatus{ResourceRules: []authorizationv1.ResourceRule{}, NonResourceRules: []authorizationv1.NonResourceRule{}}
	for _, rule := range rbac.RulesOf(who, namespace) {
		if len(rule.NonResourceURLs) > 0 {
			status.NonResourceRules = append(status.NonResourceRules, authorizationv1.NonResourceRule{Verbs: rule.Verbs, NonResourceURLs: rule.NonResourceURLs})
		} else {
			status.ResourceRules = append(status.ResourceRules, authorizationv1.ResourceRule{Verbs: rule.Verbs, APIGroups: rule.APIGroups, Resources: rule.Resources, ResourceNames: rule.ResourceNames})
		}
	}
	// A node's rights come from its pods, and cannot be listed.
	_, status.Incomplete = cluster.NodeOf(who)
	return status
}
