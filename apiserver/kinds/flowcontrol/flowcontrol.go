// Package flowcontrol declares the kinds that share the server's capacity among its clients.
package flowcontrol

import (
	"fmt"
	"slices"
	"strings"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apiserver/pkg/apis/flowcontrol/bootstrap"
	"k8s.io/apiserver/pkg/util/shufflesharding"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

type level = flowcontrolv1.PriorityLevelConfiguration

// Install declares the group.
func Install(r *registry.Registry) {
	v := r.AddVersion(flowcontrolv1.SchemeGroupVersion, flowcontrolv1.AddToScheme)
	registry.Add(v, schemaKind)
	registry.Add(v, levelKind)
}

var schemaKind = registry.Kind[*flowcontrolv1.FlowSchema]{
	Resource:      "flowschemas",
	ClusterScoped: true,
	Generation:    true,
	Default:       func(s *flowcontrolv1.FlowSchema) { registry.Default(&s.Spec.MatchingPrecedence, 1000) },
	Validate:      validateSchema,
	Row: func(s *flowcontrolv1.FlowSchema) table.Row {
		dangling := "?"
		for _, condition := range s.Status.Conditions {
			if condition.Type == flowcontrolv1.FlowSchemaConditionDangling {
				dangling = string(condition.Status)
			}
		}
		return table.Row{
			table.Name(s), table.Text("PriorityLevel", s.Spec.PriorityLevelConfiguration.Name), table.Number("MatchingPrecedence", s.Spec.MatchingPrecedence),
			table.OrNone("DistinguisherMethod", ptr.Deref(s.Spec.DistinguisherMethod, flowcontrolv1.FlowDistinguisherMethod{}).Type), table.Age(s), table.Text("MissingPL", dangling),
		}
	},
}

func validateSchema(f check.Field, s *flowcontrolv1.FlowSchema) {
	f, spec := f.At("spec"), &s.Spec
	for _, fixed := range bootstrap.MandatoryFlowSchemas {
		f.Want(fixed.Name != s.Name || equality.Semantic.DeepEqual(&fixed.Spec, spec), "", "the spec of this schema is fixed")
	}
	if s.Name != flowcontrolv1.FlowSchemaNameExempt {
		f.At("matchingPrecedence").Between(&spec.MatchingPrecedence, 2, flowcontrolv1.FlowSchemaMaxMatchingPrecedence)
	}
	f.At("priorityLevelConfiguration", "name").Required(spec.PriorityLevelConfiguration.Name, check.Subdomain)
	if method := spec.DistinguisherMethod; method != nil {
		f.At("distinguisherMethod", "type").Enum(method.Type, flowcontrolv1.FlowDistinguisherMethodByUserType, flowcontrolv1.FlowDistinguisherMethodByNamespaceType)
	}
	f.At("rules").Each(spec.Rules, func(f check.Field, rule *flowcontrolv1.PolicyRulesWithSubjects) {
		f.At("subjects").Require(len(rule.Subjects) > 0)
		f.Require(len(rule.ResourceRules)+len(rule.NonResourceRules) > 0)
		f.At("subjects").Each(rule.Subjects, validateSubject)
		f.At("resourceRules").Each(rule.ResourceRules, func(f check.Field, r *flowcontrolv1.ResourcePolicyRule) {
			validateVerbs(f.At("verbs"), r.Verbs)
			f.At("apiGroups").Matchers(r.APIGroups)
			f.At("resources").Matchers(r.Resources)
			f.At("namespaces").Require(len(r.Namespaces) > 0 || r.ClusterScope)
			f.At("namespaces").All(r.Namespaces, orWildcard(check.DNSLabel))
		})
		f.At("nonResourceRules").Each(rule.NonResourceRules, func(f check.Field, r *flowcontrolv1.NonResourcePolicyRule) {
			validateVerbs(f.At("verbs"), r.Verbs)
			f.At("nonResourceURLs").Matchers(r.NonResourceURLs)
			f.At("nonResourceURLs").All(r.NonResourceURLs, orWildcard(urlPattern))
		})
	})
}

func validateSubject(f check.Field, subject *flowcontrolv1.Subject) {
	f.At("kind").Enum(subject.Kind, flowcontrolv1.SubjectKindUser, flowcontrolv1.SubjectKindGroup, flowcontrolv1.SubjectKindServiceAccount)
	f.Selected(string(subject.Kind), check.Members(subject))
	f.At("user", "name").Require(subject.User == nil || subject.User.Name != "")
	f.At("group", "name").Require(subject.Group == nil || subject.Group.Name != "")
	if account := subject.ServiceAccount; account != nil {
		f.At("serviceAccount", "name").Required(account.Name, orWildcard(check.Subdomain))
		f.At("serviceAccount", "namespace").Required(account.Namespace, check.DNSLabel)
	}
}

func validateVerbs(f check.Field, verbs []string) {
	f.Matchers(verbs)
	for _, verb := range verbs {
		f.Enum(verb, "*", "get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", "proxy")
	}
}

func orWildcard(format check.Format) check.Format {
	return func(value string) []string {
		if value == "*" {
			return nil
		}
		return format(value)
	}
}

func urlPattern(pattern string) []string {
	if !strings.HasPrefix(pattern, "/") || strings.Contains(pattern, "//") || strings.ContainsAny(strings.TrimSuffix(pattern, "/*"), " *") {
		return []string{"must be a path without spaces, which may end in /*"}
	}
	return nil
}

var levelKind = registry.Kind[*level]{
	Resource:      "prioritylevelconfigurations",
	ClusterScoped: true,
	Generation:    true,
	Default: func(l *level) {
		if exempt := l.Spec.Exempt; exempt != nil {
			registry.DefaultPtr(&exempt.NominalConcurrencyShares, 0)
			registry.DefaultPtr(&exempt.LendablePercent, 0)
		}
		if limited := l.Spec.Limited; limited != nil {
			registry.DefaultPtr(&limited.NominalConcurrencyShares, 30)
			registry.DefaultPtr(&limited.LendablePercent, 0)
			if queuing := limited.LimitResponse.Queuing; queuing != nil {
				registry.Default(&queuing.Queues, 64)
				registry.Default(&queuing.HandSize, 8)
				registry.Default(&queuing.QueueLengthLimit, 50)
			}
		}
	},
	Validate: validateLevel,
	Row: func(l *level) table.Row {
		limited := ptr.Deref(l.Spec.Limited, flowcontrolv1.LimitedPriorityLevelConfiguration{})
		queuing := ptr.Deref(limited.LimitResponse.Queuing, flowcontrolv1.QueuingConfiguration{})
		figure := func(name string, value int32) table.Cell {
			if value == 0 {
				return table.OrNone(name, "")
			}
			return table.Text(name, fmt.Sprint(value))
		}
		return table.Row{
			table.Name(l), table.Text("Type", l.Spec.Type), figure("NominalConcurrencyShares", ptr.Deref(limited.NominalConcurrencyShares, 0)),
			figure("Queues", queuing.Queues), figure("HandSize", queuing.HandSize), figure("QueueLengthLimit", queuing.QueueLengthLimit), table.Age(l),
		}
	},
}

func validateLevel(f check.Field, l *level) {
	f, spec := f.At("spec"), &l.Spec
	f.At("type").Enum(spec.Type, flowcontrolv1.PriorityLevelEnablementExempt, flowcontrolv1.PriorityLevelEnablementLimited)
	f.At("type").Want((spec.Type == flowcontrolv1.PriorityLevelEnablementExempt) == (l.Name == flowcontrolv1.PriorityLevelConfigurationNameExempt),
		spec.Type, "must be 'Exempt' if and only if `name` is 'exempt'")
	f.Want(!slices.ContainsFunc(bootstrap.MandatoryPriorityLevelConfigurations, func(fixed *level) bool {
		return fixed.Name == l.Name && !equality.Semantic.DeepEqual(fixed.Spec.Limited, spec.Limited)
	}), "", "the spec of this level is fixed")
	if spec.Type != flowcontrolv1.PriorityLevelEnablementLimited {
		return
	}
	if f.Selected("limited", check.Members(spec)); spec.Limited == nil {
		return
	}
	f, limited := f.At("limited"), spec.Limited
	f.At("nominalConcurrencyShares").AtLeast(limited.NominalConcurrencyShares, 0)
	f.At("lendablePercent").Between(limited.LendablePercent, 0, 100)
	f.At("borrowingLimitPercent").AtLeast(limited.BorrowingLimitPercent, 0)

	f, response := f.At("limitResponse"), limited.LimitResponse
	f.At("type").Enum(response.Type, flowcontrolv1.LimitResponseTypeQueue, flowcontrolv1.LimitResponseTypeReject)
	if response.Type != flowcontrolv1.LimitResponseTypeQueue {
		f.At("queuing").Forbid(response.Queuing != nil, "may only be set when the type is 'Queue'")
	} else if f, queuing := f.At("queuing"), response.Queuing; f.Require(queuing != nil) {
		f.At("queueLengthLimit").AtLeast(&queuing.QueueLengthLimit, 1)
		f.At("queues").Between(&queuing.Queues, 1, 10_000_000)
		if _, err := shufflesharding.NewDealer(int(queuing.Queues), int(queuing.HandSize)); err != nil {
			f.At("handSize").Invalid(queuing.HandSize, err.Error())
		}
	}
}
