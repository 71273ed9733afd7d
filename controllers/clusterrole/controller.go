// Package clusterrole fills each aggregated ClusterRole with the rules of the roles that it selects.
package clusterrole

import (
	"context"
	"slices"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"wherry.dev/wherry/controllers/internal/control"
)

// Add adds the controller.
func Add(m *control.Manager) {
	roles := m.Cache[*rbacv1.ClusterRole]()
	c := control.New(m, "clusterrole-aggregation", 1, func(ctx context.Context, _ struct{}) (time.Duration, error) {
		all := slices.SortedFunc(slices.Values(roles.All()), control.ByName)
		aggregated := slices.DeleteFunc(slices.Clone(all), func(role *rbacv1.ClusterRole) bool { return role.AggregationRule == nil })
		return 0, control.Each(aggregated, func(role *rbacv1.ClusterRole) error {
			rules := aggregate(role, all, map[string]bool{role.Name: true}, nil)
			return m.Change(ctx, role, func(role *rbacv1.ClusterRole) { role.Rules = rules })
		})
	})
	roles.OnEither(func(*rbacv1.ClusterRole) { c.Enqueue(struct{}{}) })
}

// aggregate follows selectors down to the roles that have rules of their own. So a rule that is withdrawn
// there goes everywhere, even from roles that select each other.
func aggregate(role *rbacv1.ClusterRole, all []*rbacv1.ClusterRole, visited map[string]bool, rules []rbacv1.PolicyRule) []rbacv1.PolicyRule {
	for i := range role.AggregationRule.ClusterRoleSelectors {
		selected := control.Matching[*rbacv1.ClusterRole](&role.AggregationRule.ClusterRoleSelectors[i])
		for _, source := range all {
			if visited[source.Name] || !selected(source) {
				continue
			}
			visited[source.Name] = true
			if source.AggregationRule != nil {
				rules = aggregate(source, all, visited, rules)
				continue
			}
			for _, rule := range source.Rules {
				if !slices.ContainsFunc(rules, func(have rbacv1.PolicyRule) bool { return equality.Semantic.DeepEqual(have, rule) }) {
					rules = append(rules, *rule.DeepCopy())
				}
			}
		}
	}
	return rules
}
