//go:build upstream

package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
)

// resources returns all that a cluster serves, subresources too, by their path such as apps/v1/deployments.
func (c *cluster) resources(t *testing.T) map[string]metav1.APIResource {
	t.Helper()
	_, lists, err := c.Discovery().ServerGroupsAndResources()
	if err != nil {
		t.Fatal(err)
	}
	all := map[string]metav1.APIResource{}
	for _, list := range lists {
		gv, _ := schema.ParseGroupVersion(list.GroupVersion)
		for _, r := range list.APIResources {
			r.Group, r.Version = gv.Group, gv.Version
			all[list.GroupVersion+"/"+r.Name] = r
		}
	}
	return all
}

// describe says how a resource is named, what can be done with it, and which columns kubectl shows.
func (c *cluster) describe(ctx context.Context, r metav1.APIResource) string {
	text := fmt.Sprintf("%s %q namespaced=%t %v %v %v", r.Kind, r.SingularName, r.Namespaced, r.ShortNames, r.Categories, slices.Sorted(slices.Values(r.Verbs)))
	if !slices.Contains(r.Verbs, "list") {
		return text
	}
	root := "/api"
	if r.Group != "" {
		root = "/apis/" + r.Group
	}
	data, err := c.Discovery().RESTClient().Get().AbsPath(path.Join(root, r.Version, r.Name)).SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").DoRaw(ctx)
	var table metav1.Table
	if err != nil || json.Unmarshal(data, &table) != nil {
		return fmt.Sprint(text, " without a table: ", err)
	}
	for _, column := range table.ColumnDefinitions {
		text += " " + strings.ToUpper(column.Name) + strings.Repeat("+", int(column.Priority))
	}
	return text
}

func compareDiscovery(t *testing.T, theirs, ours *cluster) {
	reference, served := theirs.resources(t), ours.resources(t)
	for _, name := range slices.Sorted(maps.Keys(reference)) {
		want, got := theirs.describe(t.Context(), reference[name]), "not served"
		if r, ok := served[name]; ok {
			got = ours.describe(t.Context(), r)
		}
		if got != want && !isListed("discover "+name, got) {
			t.Errorf("%s\n  upstream: %s\n  wherry:   %s", name, want, got)
		}
	}
	t.Logf("%d resources and subresources", len(reference))
}

// compareAccess asks both clusters what each kind of caller may do with everything that both serve.
func compareAccess(t *testing.T, theirs, ours *cluster) {
	const authenticated = "system:authenticated"
	callers := map[string][]string{
		"system:anonymous":                    {"system:unauthenticated"},
		"system:serviceaccount:seeds:default": {authenticated, "system:serviceaccounts", "system:serviceaccounts:seeds"},
		"system:node:stranger":                {authenticated, "system:nodes"},
	}
	for _, role := range []string{"view", "edit", "admin", "cluster-admin"} {
		callers[role] = []string{authenticated}
		for _, c := range []*cluster{theirs, ours} {
			c.bind(t, role)
		}
	}
	reference, served := theirs.resources(t), ours.resources(t)
	asked := 0
	for _, name := range slices.Sorted(maps.Keys(reference)) {
		r, ok := served[name]
		if !ok {
			continue
		}
		question := authorizationv1.ResourceAttributes{Group: r.Group, Version: r.Version, Name: "a"}
		question.Resource, question.Subresource, _ = strings.Cut(r.Name, "/")
		if r.Namespaced {
			question.Namespace = seedNamespace
		}
		for _, question.Verb = range r.Verbs {
			for user, groups := range callers {
				asked++
				request := fmt.Sprintf("access %s %s %s", user, question.Verb, name)
				if want, got := theirs.allows(t, user, groups, question), ours.allows(t, user, groups, question); got != want && !isListed(request, fmt.Sprint(got)) {
					t.Errorf("%s: upstream says %t, wherry %t", request, want, got)
				}
			}
		}
	}
	t.Logf("%d questions", asked)
}

// bind gives the user who is named after a role that role in the seeds' namespace.
func (c *cluster) bind(t *testing.T, role string) {
	t.Helper()
	c.ensureNamespace(t, seedNamespace)
	_, err := c.RbacV1().RoleBindings(seedNamespace).Create(t.Context(), &rbacv1.RoleBinding{
		Name: role, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: role}},
	}, metav1.CreateOptions{})
	if err == nil {
		err = wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
			return c.allows(t, role, nil, authorizationv1.ResourceAttributes{Namespace: seedNamespace, Verb: "get", Resource: "pods"}), nil
		})
	}
	if err != nil {
		t.Fatal(err)
	}
}

func (c *cluster) allows(t *testing.T, user string, groups []string, question authorizationv1.ResourceAttributes) bool {
	t.Helper()
	review, err := c.AuthorizationV1().SubjectAccessReviews().Create(t.Context(), &authorizationv1.SubjectAccessReview{
		Spec: authorizationv1.SubjectAccessReviewSpec{User: user, Groups: groups, ResourceAttributes: &question},
	}, metav1.CreateOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return review.Status.Allowed
}
