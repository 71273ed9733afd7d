package admissionregistration

import (
	"path"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	plugincel "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/admission/plugin/policy/mutating/patch"
	"k8s.io/apiserver/pkg/admission/plugin/policy/validating"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

var validatingPolicyKind = registry.Kind[*admissionv1.ValidatingAdmissionPolicy]{
	Resource: "validatingadmissionpolicies", Categories: category, ClusterScoped: true, Generation: true, ConditionalUpdate: true,
	Default: func(p *admissionv1.ValidatingAdmissionPolicy) {
		registry.DefaultPtr(&p.Spec.FailurePolicy, admissionv1.Fail)
		defaultMatch(p.Spec.MatchConstraints)
	},
	Validate: func(f check.Field, p *admissionv1.ValidatingAdmissionPolicy) {
		f, spec := f.At("spec"), &p.Spec
		c := validatePolicy(f, spec.FailurePolicy, spec.ParamKind, spec.MatchConstraints, spec.MatchConditions, spec.Variables, false)
		f.At("validations").Require(len(spec.Validations)+len(spec.AuditAnnotations) > 0)
		f.At("validations").Each(spec.Validations, func(f check.Field, v *admissionv1.Validation) {
			c.compile(f.At("expression"), &validating.ValidationCondition{Expression: v.Expression})
			if v.MessageExpression != "" {
				c.compile(f.At("messageExpression"), &validating.MessageExpressionCondition{MessageExpression: v.MessageExpression})
			}
			f.At("reason").OptionalEnum(v.Reason, metav1.StatusReasonForbidden, metav1.StatusReasonInvalid, metav1.StatusReasonRequestEntityTooLarge, metav1.StatusReasonUnauthorized)
		})
		keys := sets.New[string]()
		f.At("auditAnnotations").Each(spec.AuditAnnotations, func(f check.Field, a *admissionv1.AuditAnnotation) {
			f.At("key").Is(p.Name+"/"+a.Key, check.LabelKey)
			f.At("key").Unique(keys, a.Key)
			c.compile(f.At("valueExpression"), &validating.AuditAnnotationCondition{ValueExpression: a.ValueExpression})
		})
	},
	Row: func(p *admissionv1.ValidatingAdmissionPolicy) table.Row {
		return table.Row{table.Name(p), table.Number("Validations", len(p.Spec.Validations)), paramKindCell(p.Spec.ParamKind), table.Age(p)}
	},
}

var mutatingPolicyKind = registry.Kind[*admissionv1.MutatingAdmissionPolicy]{
	Resource: "mutatingadmissionpolicies", Categories: category, ClusterScoped: true, Generation: true, ConditionalUpdate: true,
	Default: func(p *admissionv1.MutatingAdmissionPolicy) {
		registry.DefaultPtr(&p.Spec.FailurePolicy, admissionv1.Fail)
		defaultMatch(p.Spec.MatchConstraints)
	},
	Validate: func(f check.Field, p *admissionv1.MutatingAdmissionPolicy) {
		f, spec := f.At("spec"), &p.Spec
		c := validatePolicy(f, spec.FailurePolicy, spec.ParamKind, spec.MatchConstraints, spec.MatchConditions, spec.Variables, true)
		f.At("reinvocationPolicy").RequiredEnum(spec.ReinvocationPolicy, admissionv1.NeverReinvocationPolicy, admissionv1.IfNeededReinvocationPolicy)
		f.At("mutations").Require(len(spec.Mutations) > 0)
		f.At("mutations").Each(spec.Mutations, func(f check.Field, m *admissionv1.Mutation) {
			f.At("patchType").RequiredEnum(m.PatchType, admissionv1.PatchTypeApplyConfiguration, admissionv1.PatchTypeJSONPatch)
			if m.PatchType == admissionv1.PatchTypeJSONPatch {
				f.Selected("jsonPatch", check.Members(m))
			} else {
				f.Selected("applyConfiguration", check.Members(m))
			}
			if m.JSONPatch != nil {
				c.compile(f.At("jsonPatch", "expression"), &patch.JSONPatchCondition{Expression: m.JSONPatch.Expression})
			}
			if m.ApplyConfiguration != nil {
				c.compile(f.At("applyConfiguration", "expression"), &patch.ApplyConfigurationCondition{Expression: m.ApplyConfiguration.Expression})
			}
		})
	},
	Row: func(p *admissionv1.MutatingAdmissionPolicy) table.Row {
		return table.Row{table.Name(p), table.Number("Mutations", len(p.Spec.Mutations)), paramKindCell(p.Spec.ParamKind), table.Age(p)}
	},
}

var validatingBindingKind = registry.Kind[*admissionv1.ValidatingAdmissionPolicyBinding]{
	Resource: "validatingadmissionpolicybindings", Categories: category, ClusterScoped: true, Generation: true, ConditionalUpdate: true,
	Default: func(b *admissionv1.ValidatingAdmissionPolicyBinding) { defaultMatch(b.Spec.MatchResources) },
	Validate: func(f check.Field, b *admissionv1.ValidatingAdmissionPolicyBinding) {
		validateBinding(f.At("spec"), b.Spec.PolicyName, b.Spec.ParamRef, b.Spec.MatchResources)
		f, actions := f.At("spec", "validationActions"), sets.New[admissionv1.ValidationAction]()
		f.Require(len(b.Spec.ValidationActions) > 0)
		f.Each(b.Spec.ValidationActions, func(f check.Field, action *admissionv1.ValidationAction) {
			f.Enum(*action, admissionv1.Deny, admissionv1.Warn, admissionv1.Audit)
			f.Unique(actions, *action)
		})
		f.Want(!actions.HasAll(admissionv1.Deny, admissionv1.Warn), b.Spec.ValidationActions, "must not contain both Deny and Warn")
	},
	Row: func(b *admissionv1.ValidatingAdmissionPolicyBinding) table.Row {
		return bindingRow(b, b.Spec.PolicyName, b.Spec.ParamRef)
	},
}

var mutatingBindingKind = registry.Kind[*admissionv1.MutatingAdmissionPolicyBinding]{
	Resource: "mutatingadmissionpolicybindings", Categories: category, ClusterScoped: true, Generation: true, ConditionalUpdate: true,
	Default: func(b *admissionv1.MutatingAdmissionPolicyBinding) { defaultMatch(b.Spec.MatchResources) },
	Validate: func(f check.Field, b *admissionv1.MutatingAdmissionPolicyBinding) {
		validateBinding(f.At("spec"), b.Spec.PolicyName, b.Spec.ParamRef, b.Spec.MatchResources)
	},
	Row: func(b *admissionv1.MutatingAdmissionPolicyBinding) table.Row {
		return bindingRow(b, b.Spec.PolicyName, b.Spec.ParamRef)
	},
}

func defaultMatch(match *admissionv1.MatchResources) {
	if match == nil {
		return
	}
	registry.DefaultPtr(&match.MatchPolicy, admissionv1.Equivalent)
	registry.DefaultPtr(&match.NamespaceSelector, metav1.LabelSelector{})
	registry.DefaultPtr(&match.ObjectSelector, metav1.LabelSelector{})
	for _, rules := range [][]admissionv1.NamedRuleWithOperations{match.ResourceRules, match.ExcludeResourceRules} {
		for i := range rules {
			registry.DefaultPtr(&rules[i].Scope, admissionv1.AllScopes)
		}
	}
}

func validateMatch(f check.Field, match *admissionv1.MatchResources) {
	validateMatching(f, match.MatchPolicy, match.NamespaceSelector, match.ObjectSelector)
	named := func(f check.Field, rule *admissionv1.NamedRuleWithOperations) {
		f.At("resourceNames").All(rule.ResourceNames, check.PathSegment)
		validateRule(f, &rule.RuleWithOperations)
	}
	f.At("resourceRules").Each(match.ResourceRules, named)
	f.At("excludeResourceRules").Each(match.ExcludeResourceRules, named)
}

// validatePolicy checks what both kinds of policy have, and returns a compiler that knows its variables.
func validatePolicy(f check.Field, failure *admissionv1.FailurePolicyType, param *admissionv1.ParamKind, match *admissionv1.MatchResources,
	conditions []admissionv1.MatchCondition, variables []admissionv1.Variable, mutating bool) compiler {
	validateFailurePolicy(f, failure)
	if param != nil {
		f.At("paramKind", "apiVersion").Required(param.APIVersion, apiVersion)
		f.At("paramKind", "kind").Required(strings.ToLower(param.Kind), check.DNSLabel)
	}
	if f := f.At("matchConstraints"); f.Require(match != nil) {
		f.At("resourceRules").Require(len(match.ResourceRules) > 0)
		validateMatch(f, match)
	}
	c := newCompiler(f, plugincel.OptionalVariableDeclarations{HasParams: param != nil, HasAuthorizer: true, HasPatchTypes: mutating})
	c.conditions(f, conditions)
	f.At("variables").Each(variables, c.variable)
	return c
}

func apiVersion(text string) []string {
	if group, version, grouped := strings.Cut(text, "/"); grouped {
		return append(check.Subdomain(group), check.DNSLabel(version)...)
	}
	return check.DNSLabel(text)
}

func validateBinding(f check.Field, policy string, param *admissionv1.ParamRef, match *admissionv1.MatchResources) {
	f.At("policyName").Required(policy, check.Subdomain)
	f.At("matchResources").IfSet(match, validateMatch)
	f.At("paramRef").IfSet(param, func(f check.Field, ref *admissionv1.ParamRef) {
		f.Want((ref.Name == "") != (ref.Selector == nil), "", "must specify exactly one of name and selector")
		f.At("name").Optional(ref.Name, check.PathSegment)
		f.At("selector").Selector(ref.Selector)
		f.At("parameterNotFoundAction").Require(ref.ParameterNotFoundAction != nil)
		f.At("parameterNotFoundAction").OptionalEnum(ref.ParameterNotFoundAction, admissionv1.AllowAction, admissionv1.DenyAction)
	})
}

func paramKindCell(kind *admissionv1.ParamKind) table.Cell {
	if kind == nil {
		return table.Text("ParamKind", "<unset>")
	}
	return table.Text("ParamKind", kind.APIVersion+"/"+kind.Kind)
}

func bindingRow(binding metav1.Object, policy string, ref *admissionv1.ParamRef) table.Row {
	param := "<unset>"
	if ref != nil && ref.Selector != nil {
		param = metav1.FormatLabelSelector(ref.Selector)
	} else if ref != nil {
		param = path.Join(ref.Namespace, ref.Name)
	}
	return table.Row{table.Name(binding), table.Text("PolicyName", policy), table.Text("ParamRef", param), table.Age(binding)}
}
