// Package authentication serves the API by which clients ask who someone is, and get tokens.
package authentication

import (
	"context"
	"errors"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"wherry.dev/wherry/apiserver/authn"
	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
)

// Install declares the group, and the token subresource of service accounts in core.
func Install(r *registry.Registry, core *registry.Version, issuer *authn.Issuer, tokens authenticator.Token) {
	v := r.AddVersion(authenticationv1.SchemeGroupVersion, authenticationv1.AddToScheme)
	registry.AddAction(v, registry.Action[*authenticationv1.TokenReview]{
		Path: "tokenreviews", ClusterScoped: true,
		Do: func(ctx context.Context, review *authenticationv1.TokenReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			if review.Spec.Token == "" {
				return nil, apierrors.NewBadRequest("token is required for TokenReview in authentication")
			}
			review.Status = reviewToken(ctx, tokens, review.Spec)
			return review, nil
		},
	})
	registry.AddAction(v, registry.Action[*authenticationv1.SelfSubjectReview]{
		Path: "selfsubjectreviews", ClusterScoped: true,
		Do: func(ctx context.Context, _ *authenticationv1.SelfSubjectReview, _ *metav1.CreateOptions) (runtime.Object, error) {
			caller, ok := request.UserFrom(ctx)
			if !ok {
				return nil, errors.New("the request has no user")
			}
			return &authenticationv1.SelfSubjectReview{
				CreationTimestamp: metav1.Now(),
				Status:            authenticationv1.SelfSubjectReviewStatus{UserInfo: userInfo(caller)},
			}, nil
		},
	})
	registry.AddAction(core, registry.Action[*authenticationv1.TokenRequest]{
		Path: "serviceaccounts/token",
		Default: func(t *authenticationv1.TokenRequest) {
			registry.DefaultPtr(&t.Spec.ExpirationSeconds, 3600)
			if len(t.Spec.Audiences) == 0 {
				t.Spec.Audiences = []string{issuer.URL}
			}
		},
		Validate: func(f check.Field, t *authenticationv1.TokenRequest) {
			f.At("spec", "expirationSeconds").Between(t.Spec.ExpirationSeconds, 600, 1<<32)
		},
		Do: func(ctx context.Context, t *authenticationv1.TokenRequest, _ *metav1.CreateOptions) (_ runtime.Object, err error) {
			t.CreationTimestamp = metav1.Now()
			t.Status, err = issuer.Issue(ctx, request.NamespaceValue(ctx), t.Name, t.Spec)
			return t, err
		},
	})
}

func reviewToken(ctx context.Context, tokens authenticator.Token, spec authenticationv1.TokenReviewSpec) authenticationv1.TokenReviewStatus {
	// Without audiences of its own, the review keeps the server's, which ctx holds.
	if len(spec.Audiences) > 0 {
		ctx = authenticator.WithAudiences(ctx, spec.Audiences)
	}
	response, ok, err := tokens.AuthenticateToken(ctx, spec.Token)
	switch {
	case err != nil:
		return authenticationv1.TokenReviewStatus{Error: err.Error()}
	case !ok:
		return authenticationv1.TokenReviewStatus{Error: "invalid bearer token"}
	}
	return authenticationv1.TokenReviewStatus{Authenticated: true, User: userInfo(response.User), Audiences: response.Audiences}
}

func userInfo(u user.Info) authenticationv1.UserInfo {
	info := authenticationv1.UserInfo{Username: u.GetName(), UID: u.GetUID(), Groups: u.GetGroups(), Extra: map[string]authenticationv1.ExtraValue{}}
	for key, values := range u.GetExtra() {
		info.Extra[key] = values
	}
	return info
}
