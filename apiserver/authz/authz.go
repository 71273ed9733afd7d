// Package authz decides what a caller may do: by RBAC, and for a node by the pods that it runs.
package authz

import (
	"context"
	"slices"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
)

// New returns the server's authorizer. Nothing denies: a request is allowed if any of its parts allows it.
func New(nodes *Nodes, rbac *RBAC) authorizer.Authorizer {
	return authorizer.AuthorizerFunc(func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if IsPrivileged(a.GetUser()) {
			return authorizer.DecisionAllow, "", nil
		}
		if reason, ok := rbac.allows(a); ok {
			return authorizer.DecisionAllow, reason, nil
		}
		ok, err := nodes.allows(ctx, a)
		if ok {
			return authorizer.DecisionAllow, "", nil
		}
		return authorizer.DecisionNoOpinion, "", err
	})
}

// IsPrivileged reports whether a user is beyond all checks.
func IsPrivileged(u user.Info) bool {
	return slices.Contains(u.GetGroups(), user.SystemPrivilegedGroup)
}
