// Package quota says what each object counts for in a ResourceQuota. Admission charges new objects by it, and
// a controller recounts by it, so the two cannot disagree.
package quota

import (
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	quotav1 "k8s.io/apiserver/pkg/quota/v1"
	"k8s.io/apiserver/pkg/quota/v1/generic"
)

// An Evaluator measures the objects of one resource. It implements the apiserver library's interface.
type Evaluator struct {
	resource schema.GroupResource
	// alias is the short name of the object count, for the few resources that have one.
	alias corev1.ResourceName
	// tracks, usage and inScope are nil for a resource that is only counted.
	tracks  func(corev1.ResourceName) bool
	usage   func(runtime.Object) corev1.ResourceList
	inScope generic.MatchesScopeFunc
}

// For returns the evaluator of any resource.
func For(resource schema.GroupResource) Evaluator {
	e := Evaluator{resource: resource, inScope: generic.MatchesNoScopeFunc}
	switch resource.String() {
	case "pods":
		e.tracks, e.usage, e.inScope = tracksPod, podUsage, podInScope
	case "services":
		e.alias, e.tracks, e.usage = corev1.ResourceServices, tracksService, serviceUsage
	case "persistentvolumeclaims":
		e.alias, e.tracks, e.usage, e.inScope = corev1.ResourcePersistentVolumeClaims, tracksClaim, claimUsage, claimInScope
	case "configmaps", "secrets", "replicationcontrollers", "resourcequotas":
		e.alias = corev1.ResourceName(resource.Resource)
	}
	return e
}

// Weighs reports whether a change to an object can alter its usage.
func (e Evaluator) Weighs() bool { return e.usage != nil }

// GroupResource returns the resource that is measured.
func (e Evaluator) GroupResource() schema.GroupResource { return e.resource }

// Handles reports whether a request can add to usage.
func (e Evaluator) Handles(a admission.Attributes) bool {
	if a.GetOperation() == admission.Create {
		return a.GetSubresource() == ""
	}
	return e.Weighs() && a.GetOperation() == admission.Update && (a.GetSubresource() == "" || a.GetSubresource() == "resize")
}

// MatchingResources returns those of the names to which objects of this resource contribute.
func (e Evaluator) MatchingResources(names []corev1.ResourceName) []corev1.ResourceName {
	count := generic.ObjectCountQuotaResourceNameFor(e.resource)
	return slices.DeleteFunc(slices.Clone(names), func(name corev1.ResourceName) bool {
		return name != count && name != e.alias && (e.tracks == nil || !e.tracks(name))
	})
}

// Matches reports whether a quota covers an object.
func (e Evaluator) Matches(quota *corev1.ResourceQuota, item runtime.Object) (bool, error) {
	return generic.Matches(quota, item, e.MatchingResources, e.inScope)
}

// Usage returns what an object counts for.
func (e Evaluator) Usage(item runtime.Object) (corev1.ResourceList, error) {
	usage := corev1.ResourceList{}
	if e.Weighs() {
		usage = e.usage(item)
	}
	if usage[generic.ObjectCountQuotaResourceNameFor(e.resource)] = number(1); e.alias != "" {
		usage[e.alias] = number(1)
	}
	return usage, nil
}

// Total returns what some objects use of a quota, with an entry for each limit that they could count toward.
func (e Evaluator) Total(spec corev1.ResourceQuotaSpec, items []runtime.Object) (corev1.ResourceList, error) {
	names := e.MatchingResources(quotav1.ResourceNames(spec.Hard))
	stats, err := generic.CalculateUsageStats(quotav1.UsageStatsOptions{Scopes: spec.Scopes, ScopeSelector: spec.ScopeSelector, Resources: names},
		func(string) ([]runtime.Object, error) { return items, nil }, e.inScope, e.Usage)
	return quotav1.Mask(stats.Used, names), err
}

// UsageStats is not used by admission. The controller, which has the objects, calls Total.
func (Evaluator) UsageStats(quotav1.UsageStatsOptions) (quotav1.UsageStats, error) {
	return quotav1.UsageStats{}, errors.ErrUnsupported
}

// MatchingScopes returns the scopes that an object is in.
func (e Evaluator) MatchingScopes(item runtime.Object, scopes []corev1.ScopedResourceSelectorRequirement) (matching []corev1.ScopedResourceSelectorRequirement, _ error) {
	for _, scope := range scopes {
		if in, err := e.inScope(scope, item); err != nil {
			return nil, err
		} else if in {
			matching = append(matching, scope)
		}
	}
	return matching, nil
}

// UncoveredQuotaScopes returns the scopes that need a quota and have none.
func (Evaluator) UncoveredQuotaScopes(limited, covered []corev1.ScopedResourceSelectorRequirement) ([]corev1.ScopedResourceSelectorRequirement, error) {
	return slices.DeleteFunc(slices.Clone(limited), func(scope corev1.ScopedResourceSelectorRequirement) bool {
		return slices.ContainsFunc(covered, func(c corev1.ScopedResourceSelectorRequirement) bool { return c.ScopeName == scope.ScopeName })
	}), nil
}

func number(n int) resource.Quantity { return *resource.NewQuantity(int64(n), resource.DecimalSI) }

// selects applies a scope's operator to a name, which is empty if the object has none.
func selects(scope corev1.ScopedResourceSelectorRequirement, name string) bool {
	switch scope.Operator {
	case corev1.ScopeSelectorOpIn:
		return slices.Contains(scope.Values, name)
	case corev1.ScopeSelectorOpNotIn:
		return !slices.Contains(scope.Values, name)
	case corev1.ScopeSelectorOpDoesNotExist:
		return name == ""
	}
	return name != ""
}
