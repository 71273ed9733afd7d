// Package policy declares the kinds of the policy API group.
package policy

import (
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group.
func Install(r *registry.Registry) {
	registry.Add(r.AddVersion(policyv1.SchemeGroupVersion, policyv1.AddToScheme), budgetKind)
}

var budgetKind = registry.Kind[*policyv1.PodDisruptionBudget]{
	Resource:          "poddisruptionbudgets",
	ShortNames:        []string{"pdb"},
	Name:              registry.AnyName,
	Generation:        true,
	ConditionalUpdate: true,
	Validate: func(f check.Field, budget *policyv1.PodDisruptionBudget) {
		f, spec := f.At("spec"), &budget.Spec
		f.Want(spec.MinAvailable == nil || spec.MaxUnavailable == nil, spec, "minAvailable and maxUnavailable cannot be both set")
		f.At("minAvailable").Share(spec.MinAvailable)
		f.At("maxUnavailable").Share(spec.MaxUnavailable)
		f.At("selector").Selector(spec.Selector)
		f.At("unhealthyPodEvictionPolicy").OptionalEnum(spec.UnhealthyPodEvictionPolicy, policyv1.IfHealthyBudget, policyv1.AlwaysAllow)
	},
	ValidateStatus: func(f check.Field, budget, _ *policyv1.PodDisruptionBudget) {
		f.At("status", "disruptionsAllowed").AtLeast(&budget.Status.DisruptionsAllowed, 0)
		f.At("status", "conditions").Conditions(budget.Status.Conditions)
	},
	Row: func(budget *policyv1.PodDisruptionBudget) table.Row {
		bound := func(name string, value *intstr.IntOrString) table.Cell {
			return table.Text(name, new(ptr.Deref(value, intstr.FromString("N/A"))).String())
		}
		return table.Row{
			table.Name(budget), bound("Min Available", budget.Spec.MinAvailable), bound("Max Unavailable", budget.Spec.MaxUnavailable),
			table.Number("Allowed Disruptions", budget.Status.DisruptionsAllowed), table.Age(budget),
		}
	},
}
