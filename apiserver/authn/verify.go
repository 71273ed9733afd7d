package authn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"

	"wherry.dev/wherry/apiserver/registry"
)

// AuthenticateToken accepts a token of this issuer while everything that it is bound to exists. It asks
// the store each time, so a deletion takes effect at once.
func (i *Issuer) AuthenticateToken(ctx context.Context, text string) (*authenticator.Response, bool, error) {
	var c claims
	token, err := jwt.ParseSigned(text, []jose.SignatureAlgorithm{jose.ES256})
	if err != nil || token.UnsafeClaimsWithoutVerification(&c) != nil || c.Issuer != i.URL {
		return nil, false, nil
	}
	if err := token.Claims(i.public, &c); err != nil {
		return nil, false, errors.New("the token's signature is not this cluster's")
	}
	if err := c.Validate(jwt.Expected{Time: time.Now()}); err != nil {
		return nil, false, errors.New("the token has expired, or is not valid yet")
	}
	wanted, ok := authenticator.AudiencesFrom(ctx)
	if !ok {
		wanted = authenticator.Audiences{i.URL}
	}
	audiences := wanted.Intersect(authenticator.Audiences(c.Audience))
	if len(audiences) == 0 {
		return nil, false, fmt.Errorf("token audiences %q is invalid for the target audiences %q", c.Audience, wanted)
	}

	b := c.Kubernetes
	info := serviceaccount.ServiceAccountInfo{Namespace: b.Namespace, Name: b.ServiceAccount.Name, UID: string(b.ServiceAccount.UID), CredentialID: "JTI=" + c.ID}
	if b.Node != nil {
		info.NodeName, info.NodeUID = b.Node.Name, string(b.Node.UID)
	}
	err = exists[*corev1.ServiceAccount](ctx, i.registry, b.Namespace, b.ServiceAccount)
	switch {
	case err != nil:
	case b.Pod != nil:
		info.PodName, info.PodUID = b.Pod.Name, string(b.Pod.UID)
		err = exists[*corev1.Pod](ctx, i.registry, b.Namespace, *b.Pod)
	case b.Secret != nil:
		err = exists[*corev1.Secret](ctx, i.registry, b.Namespace, *b.Secret)
	case b.Node != nil:
		err = exists[*corev1.Node](ctx, i.registry, "", *b.Node)
	}
	if err != nil {
		return nil, false, err
	}
	return &authenticator.Response{User: info.UserInfo(), Audiences: audiences}, true, nil
}

// exists fails if an object is gone, has been replaced, or is only held back by a finalizer.
func exists[T registry.Object](ctx context.Context, r *registry.Registry, namespace string, ref reference) error {
	obj, err := registry.Get[T](ctx, r, namespace, ref.Name)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err != nil || obj.GetUID() != ref.UID || (obj.GetDeletionTimestamp() != nil && time.Since(obj.GetDeletionTimestamp().Time) > jwt.DefaultLeeway) {
		return fmt.Errorf("the token is bound to %q, which no longer exists", ref.Name)
	}
	return nil
}
