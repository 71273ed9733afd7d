// Package rbac declares roles and their bindings.
package rbac

import (
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group. The checks against escalation are part of admission.
func Install(r *registry.Registry) {
	v := r.AddVersion(rbacv1.SchemeGroupVersion, rbacv1.AddToScheme)
	registry.Add(v, registry.Kind[*rbacv1.Role]{
		Resource: "roles", Name: registry.AnyName, CreateOnUpdate: true,
		Validate: func(f check.Field, role *rbacv1.Role) { validateRules(f, role.Rules, true) },
		Row:      func(role *rbacv1.Role) table.Row { return table.Row{table.Name(role), table.CreatedAt(role)} },
	})
	registry.Add(v, registry.Kind[*rbacv1.ClusterRole]{
		Resource: "clusterroles", Name: registry.AnyName, CreateOnUpdate: true, ClusterScoped: true,
		Validate: func(f check.Field, role *rbacv1.ClusterRole) {
			validateRules(f, role.Rules, false)
			if rule := role.AggregationRule; rule != nil {
				f = f.At("aggregationRule", "clusterRoleSelectors")
				f.Require(len(rule.ClusterRoleSelectors) > 0)
				f.Each(rule.ClusterRoleSelectors, check.Field.Selector)
			}
		},
		Row: func(role *rbacv1.ClusterRole) table.Row { return table.Row{table.Name(role), table.CreatedAt(role)} },
	})
	registry.Add(v, bindingKind("rolebindings", false, func(b *rbacv1.RoleBinding) (*rbacv1.RoleRef, []rbacv1.Subject) { return &b.RoleRef, b.Subjects }))
	registry.Add(v, bindingKind("clusterrolebindings", true, func(b *rbacv1.ClusterRoleBinding) (*rbacv1.RoleRef, []rbacv1.Subject) { return &b.RoleRef, b.Subjects }))
}

func validateRules(f check.Field, rules []rbacv1.PolicyRule, namespaced bool) {
	f.At("rules").Each(rules, func(f check.Field, rule *rbacv1.PolicyRule) {
		f.At("verbs").Require(len(rule.Verbs) > 0)
		if len(rule.NonResourceURLs) == 0 {
			f.At("apiGroups").Require(len(rule.APIGroups) > 0)
			f.At("resources").Require(len(rule.Resources) > 0)
			return
		}
		f = f.At("nonResourceURLs")
		f.Want(!namespaced, rule.NonResourceURLs, "namespaced rules cannot apply to non-resource URLs")
		f.Want(len(rule.APIGroups)+len(rule.Resources)+len(rule.ResourceNames) == 0, rule.NonResourceURLs, "rules cannot apply to both regular resources and non-resource URLs")
	})
}

func bindingKind[T registry.Object](resource string, clusterScoped bool, parts func(T) (*rbacv1.RoleRef, []rbacv1.Subject)) registry.Kind[T] {
	return registry.Kind[T]{
		Resource: resource, Name: registry.AnyName, CreateOnUpdate: true, ClusterScoped: clusterScoped,
		Default: func(binding T) {
			role, subjects := parts(binding)
			registry.Default(&role.APIGroup, rbacv1.GroupName)
			for i := range subjects {
				if subjects[i].Kind == rbacv1.UserKind || subjects[i].Kind == rbacv1.GroupKind {
					registry.Default(&subjects[i].APIGroup, rbacv1.GroupName)
				}
			}
		},
		Validate: func(f check.Field, binding T) {
			role, subjects := parts(binding)
			validateBinding(f, role, subjects, clusterScoped)
		},
		ValidateUpdate: func(f check.Field, binding, old T) {
			role, _ := parts(binding)
			before, _ := parts(old)
			f.At("roleRef").Want(*role == *before, role, "cannot change roleRef")
		},
		Row: func(binding T) table.Row {
			role, subjects := parts(binding)
			return bindingRow(binding, role, subjects)
		},
	}
}

func validateBinding(f check.Field, role *rbacv1.RoleRef, subjects []rbacv1.Subject, clusterScoped bool) {
	f.At("roleRef", "apiGroup").Enum(role.APIGroup, rbacv1.GroupName)
	if clusterScoped {
		f.At("roleRef", "kind").Enum(role.Kind, "ClusterRole")
	} else {
		f.At("roleRef", "kind").Enum(role.Kind, "ClusterRole", "Role")
	}
	f.At("roleRef", "name").Required(role.Name, check.PathSegment)
	f.At("subjects").Each(subjects, func(f check.Field, subject *rbacv1.Subject) {
		f.At("name").Require(subject.Name != "")
		switch subject.Kind {
		case rbacv1.ServiceAccountKind:
			f.At("name").Optional(subject.Name, check.Subdomain)
			f.At("apiGroup").Enum(subject.APIGroup, "")
			f.At("namespace").Require(subject.Namespace != "" || !clusterScoped)
		case rbacv1.UserKind, rbacv1.GroupKind:
			f.At("apiGroup").Enum(subject.APIGroup, rbacv1.GroupName)
		default:
			f.At("kind").Enum(subject.Kind, rbacv1.ServiceAccountKind, rbacv1.UserKind, rbacv1.GroupKind)
		}
	})
}

func bindingRow(binding metav1.Object, role *rbacv1.RoleRef, subjects []rbacv1.Subject) table.Row {
	names := map[string][]string{}
	for _, subject := range subjects {
		if subject.Kind == rbacv1.ServiceAccountKind {
			subject.Name = subject.Namespace + "/" + subject.Name
		}
		names[subject.Kind] = append(names[subject.Kind], subject.Name)
	}
	row := table.Row{table.Name(binding), table.Text("Role", role.Kind+"/"+role.Name), table.Age(binding)}
	for _, kind := range []string{rbacv1.UserKind, rbacv1.GroupKind, rbacv1.ServiceAccountKind} {
		row = append(row, table.Text(kind+"s", strings.Join(names[kind], ", ")).Wide())
	}
	return row
}
