package authz

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	rbacinformers "k8s.io/client-go/informers/rbac/v1"
	rbaclisters "k8s.io/client-go/listers/rbac/v1"
	"k8s.io/client-go/tools/cache"
)

const bySubject = "subject"

// RBAC answers from roles and bindings. Bindings are indexed by namespace and subject, so a decision
// looks only at those that name the caller.
type RBAC struct {
	roles                     rbaclisters.RoleLister
	clusterRoles              rbaclisters.ClusterRoleLister
	bindings, clusterBindings cache.Indexer
}

// NewRBAC must be called before the informers start.
func NewRBAC(informers rbacinformers.Interface) (*RBAC, error) {
	bindings, clusterBindings := informers.RoleBindings().Informer(), informers.ClusterRoleBindings().Informer()
	indexers := cache.Indexers{bySubject: func(obj any) ([]string, error) { return subjectKeys(asBinding(obj)), nil }}
	return &RBAC{
		roles: informers.Roles().Lister(), clusterRoles: informers.ClusterRoles().Lister(),
		bindings: bindings.GetIndexer(), clusterBindings: clusterBindings.GetIndexer(),
	}, errors.Join(bindings.AddIndexers(indexers), clusterBindings.AddIndexers(indexers))
}

// asBinding sees a ClusterRoleBinding as a RoleBinding with no namespace.
func asBinding(obj any) *rbacv1.RoleBinding {
	if cluster, ok := obj.(*rbacv1.ClusterRoleBinding); ok {
		return (*rbacv1.RoleBinding)(cluster)
	}
	return obj.(*rbacv1.RoleBinding)
}

// subjectKey is unambiguous because neither a namespace nor a kind holds a slash.
func subjectKey(namespace, kind, name string) string { return namespace + "/" + kind + "/" + name }

func subjectKeys(binding *rbacv1.RoleBinding) []string {
	var keys []string
	for _, s := range binding.Subjects {
		if s.Kind == rbacv1.ServiceAccountKind {
			s.Kind, s.Name = rbacv1.UserKind, serviceaccount.MakeUsername(cmp.Or(s.Namespace, binding.Namespace), s.Name)
		}
		keys = append(keys, subjectKey(binding.Namespace, s.Kind, s.Name))
	}
	return keys
}

// bindingsOf yields the bindings that apply to a user in a namespace, the cluster's first.
func (r *RBAC) bindingsOf(u user.Info, namespace string) iter.Seq[*rbacv1.RoleBinding] {
	return func(yield func(*rbacv1.RoleBinding) bool) {
		from := func(index cache.Indexer, namespace string) bool {
			keys := []string{subjectKey(namespace, rbacv1.UserKind, u.GetName())}
			for _, group := range u.GetGroups() {
				keys = append(keys, subjectKey(namespace, rbacv1.GroupKind, group))
			}
			for _, key := range keys {
				found, _ := index.ByIndex(bySubject, key) // It fails only for an unknown index.
				for _, obj := range found {
					if !yield(asBinding(obj)) {
						return false
					}
				}
			}
			return true
		}
		if from(r.clusterBindings, "") && namespace != "" {
			from(r.bindings, namespace)
		}
	}
}

// rulesOf returns what a binding grants: nothing, while its role does not exist.
func (r *RBAC) rulesOf(binding *rbacv1.RoleBinding) []rbacv1.PolicyRule {
	if binding.RoleRef.Kind == "Role" {
		if role, err := r.roles.Roles(binding.Namespace).Get(binding.RoleRef.Name); err == nil {
			return role.Rules
		}
	} else if role, err := r.clusterRoles.Get(binding.RoleRef.Name); err == nil {
		return role.Rules
	}
	return nil
}

// RulesOf returns all that a user is granted in a namespace, or across the cluster if that is empty.
func (r *RBAC) RulesOf(u user.Info, namespace string) []rbacv1.PolicyRule {
	var rules []rbacv1.PolicyRule
	for binding := range r.bindingsOf(u, namespace) {
		rules = append(rules, r.rulesOf(binding)...)
	}
	return rules
}

func (r *RBAC) allows(a authorizer.Attributes) (reason string, ok bool) {
	for binding := range r.bindingsOf(a.GetUser(), a.GetNamespace()) {
		if anyRuleAllows(r.rulesOf(binding), a) {
			return fmt.Sprintf("RBAC: allowed by the binding %q of %s %q", binding.Name, binding.RoleRef.Kind, binding.RoleRef.Name), true
		}
	}
	return "", false
}

func anyRuleAllows(rules []rbacv1.PolicyRule, a authorizer.Attributes) bool {
	for i := range rules {
		if ruleAllows(&rules[i], a) {
			return true
		}
	}
	return false
}

func ruleAllows(rule *rbacv1.PolicyRule, a authorizer.Attributes) bool {
	if !listed(rule.Verbs, a.GetVerb()) {
		return false
	}
	if !a.IsResourceRequest() {
		return slices.ContainsFunc(rule.NonResourceURLs, func(pattern string) bool {
			prefix, wild := strings.CutSuffix(pattern, "*")
			return pattern == a.GetPath() || (wild && strings.HasPrefix(a.GetPath(), prefix))
		})
	}
	if !listed(rule.APIGroups, a.GetAPIGroup()) || (len(rule.ResourceNames) > 0 && !slices.Contains(rule.ResourceNames, a.GetName())) {
		return false
	}
	if sub := a.GetSubresource(); sub != "" {
		return listed(rule.Resources, a.GetResource()+"/"+sub) || slices.Contains(rule.Resources, "*/"+sub)
	}
	return listed(rule.Resources, a.GetResource())
}

func listed(values []string, value string) bool {
	return slices.Contains(values, value) || slices.Contains(values, "*")
}
