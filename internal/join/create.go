package join

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/retry"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/config"
	"wherry.dev/wherry/internal/crd"
)

const resource = "jointokens"

// Tokens is a client for JoinTokens.
type Tokens = gentype.ClientWithList[*v1alpha1.JoinToken, *v1alpha1.JoinTokenList]

// NewTokens returns the client. It does not connect yet.
func NewTokens(base *rest.Config) (*Tokens, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	own := rest.CopyConfig(base)
	own.APIPath = "/apis"
	own.ContentConfig = rest.ContentConfig{GroupVersion: &v1alpha1.GroupVersion, NegotiatedSerializer: serializer.NewCodecFactory(scheme).WithoutConversion()}
	client, err := rest.RESTClientFor(own)
	if err != nil {
		return nil, err
	}
	return gentype.NewClientWithList(resource, client, runtime.NewParameterCodec(scheme), "",
		func() *v1alpha1.JoinToken { return &v1alpha1.JoinToken{} }, func() *v1alpha1.JoinTokenList { return &v1alpha1.JoinTokenList{} }), nil
}

// CreateToken makes a token with an administrator's credentials, and removes those that have expired.
// It fills in the hash of spec.
func CreateToken(ctx context.Context, admin *rest.Config, spec v1alpha1.JoinTokenSpec) (Token, error) {
	roots, err := certutil.ParseCertsPEM(admin.CAData)
	if err != nil {
		return Token{}, fmt.Errorf("reading the cluster's CA: %w", err)
	}
	tokens, err := NewTokens(admin)
	if err != nil {
		return Token{}, err
	}
	if err := crd.Define(ctx, admin, config.JoinTokens); err != nil {
		return Token{}, err
	}
	var existing *v1alpha1.JoinTokenList
	// The server's own cache shows a definition as established a moment after the store does.
	if err := retry.OnError(wait.Backoff{Duration: 50 * time.Millisecond, Steps: 200}, apierrors.IsNotFound, func() (err error) {
		existing, err = tokens.List(ctx, metav1.ListOptions{})
		return err
	}); err != nil {
		return Token{}, err
	}
	for _, old := range existing.Items {
		if time.Now().After(old.Spec.Expires.Time) {
			_ = tokens.Delete(ctx, old.Name, metav1.DeleteOptions{}) // It works no longer, whether it goes or not.
		}
	}
	token := NewToken(roots[0].Raw)
	spec.SecretHash = token.SecretHash()
	_, err = tokens.Create(ctx, &v1alpha1.JoinToken{Name: token.ID, Spec: spec}, metav1.CreateOptions{})
	return token, err
}
