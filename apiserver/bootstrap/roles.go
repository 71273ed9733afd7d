package bootstrap

import (
	"bytes"
	"fmt"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes/scheme"
	rbacvalidation "k8s.io/component-helpers/auth/rbac/validation"

	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/config"
)

// roleTasks ensures the default roles and bindings. What an administrator added to them stays.
func roleTasks() ([]task, error) {
	var tasks []task
	for document := range bytes.SplitSeq(config.Roles, []byte("\n---\n")) {
		obj, _, err := scheme.Codecs.UniversalDeserializer().Decode(document, nil, nil)
		if err != nil {
			return nil, fmt.Errorf("reading the default roles: %w", err)
		}
		switch want := obj.(type) {
		case *rbacv1.ClusterRole:
			tasks = append(tasks, ensureDefault(want, func(stored *rbacv1.ClusterRole) { addRules(&stored.Rules, want.Rules) }))
		case *rbacv1.Role:
			tasks = append(tasks, ensureDefault(want, func(stored *rbacv1.Role) { addRules(&stored.Rules, want.Rules) }))
		case *rbacv1.ClusterRoleBinding:
			tasks = append(tasks, ensureDefault(want, func(stored *rbacv1.ClusterRoleBinding) { addSubjects(&stored.Subjects, want.Subjects) }))
		default:
			return nil, fmt.Errorf("the default roles hold a %T", obj)
		}
	}
	return tasks, nil
}

func ensureDefault[T registry.Object](want T, refresh func(stored T)) task {
	want.SetLabels(labels.Merge(want.GetLabels(), labels.Set{"kubernetes.io/bootstrapping": "rbac-defaults"}))
	want.SetAnnotations(map[string]string{rbacv1.AutoUpdateAnnotationKey: "true"})
	return ensure(want, func(stored T) {
		if stored.GetAnnotations()[rbacv1.AutoUpdateAnnotationKey] != "false" {
			refresh(stored)
		}
	})
}

func addRules(rules *[]rbacv1.PolicyRule, want []rbacv1.PolicyRule) {
	_, missing := rbacvalidation.Covers(*rules, want)
	*rules = append(*rules, missing...)
}

func addSubjects(subjects *[]rbacv1.Subject, want []rbacv1.Subject) {
	for _, subject := range want {
		if !slices.ContainsFunc(*subjects, func(s rbacv1.Subject) bool { return s.Kind == subject.Kind && s.Name == subject.Name }) {
			*subjects = append(*subjects, subject)
		}
	}
}
