package authz

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/client-go/informers"
	rbacvalidation "k8s.io/component-helpers/auth/rbac/validation"
	"pgregory.net/rapid"
)

// The check against escalation uses another library's idea of what a rule covers. If the two differed,
// someone could grant what they cannot do.
func TestARuleAllowsExactlyWhatItCovers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		some := func(least int, values ...string) []string {
			return rapid.SliceOfN(rapid.SampledFrom(values), least, 2).Draw(t, "rule")
		}
		one := func(values ...string) string { return rapid.SampledFrom(values).Draw(t, "request") }
		rule := rbacv1.PolicyRule{
			Verbs: some(1, "*", "get", "list"), APIGroups: some(1, "*", "", "apps"), ResourceNames: some(0, "a", "b", "*"),
			Resources: some(1, "*", "pods", "pods/log", "*/log", "pods/*", "nodes"),
		}
		request := authorizer.AttributesRecord{
			ResourceRequest: true, Verb: one("get", "list"), APIGroup: one("", "apps"), Resource: one("pods", "nodes"), Subresource: one("", "log"), Name: one("", "a"),
		}
		asRule := rbacv1.PolicyRule{Verbs: []string{request.Verb}, APIGroups: []string{request.APIGroup}, Resources: []string{path.Join(request.Resource, request.Subresource)}}
		if request.Name != "" {
			asRule.ResourceNames = []string{request.Name}
		}
		if want, _ := rbacvalidation.Covers([]rbacv1.PolicyRule{rule}, []rbacv1.PolicyRule{asRule}); ruleAllows(&rule, request) != want {
			t.Errorf("%v and %+v: want %t", rule, request, want)
		}
	})
}

func TestADecisionLooksOnlyAtTheCallersBindings(t *testing.T) {
	rbac, err := NewRBAC(informers.NewSharedInformerFactory(nil, 0).Rbac().V1())
	for i := range 1000 {
		subjects := []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: fmt.Sprint("user-", i)}, {Kind: rbacv1.ServiceAccountKind, Name: "robot"}}
		err = errors.Join(err,
			rbac.clusterBindings.Add(&rbacv1.ClusterRoleBinding{Name: fmt.Sprint(i), Subjects: subjects[:1]}),
			rbac.bindings.Add(&rbacv1.RoleBinding{Namespace: fmt.Sprint("ns-", i), Name: "a", Subjects: subjects}))
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct {
		who       user.DefaultInfo
		namespace string
		want      int
	}{
		{user.DefaultInfo{Name: "user-7"}, "ns-7", 2},
		{user.DefaultInfo{Name: "user-7"}, "ns-8", 1},
		{user.DefaultInfo{Name: "a", Groups: []string{"user-7"}}, "ns-7", 0},
		{user.DefaultInfo{Name: "system:serviceaccount:ns-7:robot"}, "ns-7", 1},
		{user.DefaultInfo{Name: "system:serviceaccount:ns-8:robot"}, "ns-7", 0},
	} {
		if got := len(slices.Collect(rbac.bindingsOf(&tc.who, tc.namespace))); got != tc.want {
			t.Errorf("%v in %s: %d bindings were visited, want %d", tc.who, tc.namespace, got, tc.want)
		}
	}
}
