package core

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/kinds/podspec"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var limitRangeKind = registry.Kind[*corev1.LimitRange]{
	Resource:       "limitranges",
	ShortNames:     []string{"limits"},
	CreateOnUpdate: true,
	Default: func(lr *corev1.LimitRange) {
		for i := range lr.Spec.Limits {
			item := &lr.Spec.Limits[i]
			podspec.RoundUp(item.Max, item.Min, item.Default, item.DefaultRequest, item.MaxLimitRequestRatio)
			if item.Type == corev1.LimitTypeContainer {
				podspec.Fill(&item.Default, item.Max)
				podspec.Fill(&item.DefaultRequest, item.Default)
				podspec.Fill(&item.DefaultRequest, item.Min)
			}
		}
	},
	Validate: func(f check.Field, lr *corev1.LimitRange) {
		types := sets.New[corev1.LimitType]()
		f.At("spec", "limits").Each(lr.Spec.Limits, func(f check.Field, item *corev1.LimitRangeItem) {
			f.At("type").Unique(types, item.Type)
			validateLimit(f, item)
		})
	},
	Row: func(lr *corev1.LimitRange) table.Row { return table.Row{table.Name(lr), table.CreatedAt(lr)} },
}

func validateLimit(f check.Field, item *corev1.LimitRangeItem) {
	names := podspec.ContainerResourceName
	switch item.Type {
	case corev1.LimitTypeContainer:
	case corev1.LimitTypePod:
		f.At("default").Forbid(len(item.Default) > 0, "may not be specified when `type` is 'Pod'")
		f.At("defaultRequest").Forbid(len(item.DefaultRequest) > 0, "may not be specified when `type` is 'Pod'")
	case corev1.LimitTypePersistentVolumeClaim:
		names = check.LabelKey
		f.At("limits").Require(!item.Min.Storage().IsZero() || !item.Max.Storage().IsZero())
	default:
		names = check.LabelKey
		f.At("type").Is(string(item.Type), check.LabelKey)
		f.At("type").Want(strings.Contains(string(item.Type), "/"), item.Type, "must be a standard limit type or fully qualified")
	}
	// For each resource, these must not decrease.
	rising := []struct {
		name string
		list corev1.ResourceList
	}{{"min", item.Min}, {"defaultRequest", item.DefaultRequest}, {"default", item.Default}, {"max", item.Max}}
	for i, low := range rising {
		for name, amount := range low.list {
			f := f.At(low.name).Key(string(name))
			f.Is(string(name), names)
			for _, high := range rising[i+1:] {
				bound, set := high.list[name]
				f.Want(!set || amount.Cmp(bound) <= 0, amount.String(), fmt.Sprintf("%s value %s is greater than %s value %s", low.name, &amount, high.name, &bound))
			}
		}
	}
	for name, ratio := range item.MaxLimitRequestRatio {
		f.At("maxLimitRequestRatio").Key(string(name)).Want(ratio.CmpInt64(1) >= 0, ratio.String(), "must be at least 1")
	}
}

var quotaKind = registry.Kind[*corev1.ResourceQuota]{
	Resource:      "resourcequotas",
	ShortNames:    []string{"quota"},
	ReturnDeleted: true,
	Default:       func(q *corev1.ResourceQuota) { podspec.RoundUp(q.Spec.Hard) },
	Validate:      validateQuota,
	ValidateUpdate: func(f check.Field, q, old *corev1.ResourceQuota) {
		f.At("spec", "scopes").Want(sets.New(q.Spec.Scopes...).Equal(sets.New(old.Spec.Scopes...)), q.Spec.Scopes, "field is immutable")
	},
	Row: func(q *corev1.ResourceQuota) table.Row {
		var requests, limits []string
		for _, name := range slices.Sorted(maps.Keys(q.Status.Hard)) {
			used, hard := q.Status.Used[name], q.Status.Hard[name]
			if usage := fmt.Sprintf("%s: %s/%s", name, &used, &hard); strings.HasPrefix(string(name), "limits.") {
				limits = append(limits, usage)
			} else {
				requests = append(requests, usage)
			}
		}
		return table.Row{table.Name(q), table.Text("Request", strings.Join(requests, ", ")), table.Text("Limit", strings.Join(limits, ", ")), table.Age(q)}
	},
}

var countedByName = sets.New("pods", "services", "services.nodeports", "services.loadbalancers", "replicationcontrollers",
	"resourcequotas", "secrets", "configmaps", "persistentvolumeclaims", "requests.storage")

func quotaResourceName(name string) []string {
	if countedByName.Has(name) {
		return nil
	}
	if len(podspec.ContainerResourceName(strings.TrimPrefix(strings.TrimPrefix(name, "requests."), "limits."))) > 0 {
		return []string{"must be a standard resource for quota"}
	}
	return nil
}

func validateQuota(f check.Field, q *corev1.ResourceQuota) {
	f = f.At("spec")
	for name, amount := range q.Spec.Hard {
		f.At("hard").Key(string(name)).Is(string(name), quotaResourceName)
		f.At("hard").Key(string(name)).NonNegativeQuantity(amount)
	}
	validateScopes(f.At("scopes"), f.At("scopes"), q.Spec.Scopes, q.Spec.Hard)
	if q.Spec.ScopeSelector == nil {
		return
	}
	f = f.At("scopeSelector", "matchExpressions")
	var scopes []corev1.ResourceQuotaScope
	for _, r := range q.Spec.ScopeSelector.MatchExpressions {
		scopes = append(scopes, r.ScopeName)
		switch r.Operator {
		case corev1.ScopeSelectorOpIn, corev1.ScopeSelectorOpNotIn:
			f.At("values").Require(len(r.Values) > 0)
		case corev1.ScopeSelectorOpExists, corev1.ScopeSelectorOpDoesNotExist:
			f.At("values").Want(len(r.Values) == 0, r.Values, "must be empty for this operator")
		default:
			f.At("operator").Invalid(r.Operator, "not a valid selector operator")
		}
		hasValues := r.ScopeName == corev1.ResourceQuotaScopePriorityClass || r.ScopeName == corev1.ResourceQuotaScopeVolumeAttributesClass
		f.At("operator").Want(hasValues || r.Operator == corev1.ScopeSelectorOpExists, r.Operator, "must be 'Exists' for this scope")
	}
	validateScopes(f, f.At("scopeName"), scopes, q.Spec.Hard)
}

func validateScopes(f, names check.Field, scopes []corev1.ResourceQuotaScope, hard corev1.ResourceList) {
	for _, scope := range scopes {
		tracked := sets.New("pods", "cpu", "memory", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory")
		switch scope {
		case corev1.ResourceQuotaScopeBestEffort:
			tracked = sets.New("pods")
		case corev1.ResourceQuotaScopeVolumeAttributesClass:
			tracked = sets.New("persistentvolumeclaims", "requests.storage")
		case corev1.ResourceQuotaScopeTerminating, corev1.ResourceQuotaScopeNotTerminating, corev1.ResourceQuotaScopeNotBestEffort,
			corev1.ResourceQuotaScopePriorityClass, corev1.ResourceQuotaScopeCrossNamespacePodAffinity:
		default:
			names.Invalid(scope, "unsupported scope")
		}
		for name := range hard {
			f.Want(tracked.Has(string(name)) || strings.Contains(string(name), "/"), scopes, fmt.Sprintf("scope %s does not apply to %s", scope, name))
		}
		f.Want(!slices.Contains(scopes, "Not"+scope), scopes, "conflicting scopes")
	}
}
