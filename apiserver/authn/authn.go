// Package authn establishes who is calling: by client certificate, service account token or OIDC token.
package authn

import (
	"context"
	"fmt"
	"sync"

	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/group"
	"k8s.io/apiserver/pkg/authentication/request/anonymous"
	"k8s.io/apiserver/pkg/authentication/request/bearertoken"
	requestunion "k8s.io/apiserver/pkg/authentication/request/union"
	"k8s.io/apiserver/pkg/authentication/request/websocket"
	x509request "k8s.io/apiserver/pkg/authentication/request/x509"
	tokenunion "k8s.io/apiserver/pkg/authentication/token/union"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
)

// publicPaths are all that can be had without credentials, whatever RBAC grants to system:anonymous.
var publicPaths = []string{"/healthz", "/livez", "/readyz", "/version", "/version/"}

// Tokens returns the authenticator of bearer tokens: the cluster's own, and those of the OIDC issuers in
// configFile, if that is set.
func Tokens(ctx context.Context, issuer *Issuer, configFile string) (authenticator.Token, error) {
	all := []authenticator.Token{issuer}
	if configFile != "" {
		external, err := oidcAuthenticators(ctx, configFile, issuer.URL)
		if err != nil {
			return nil, fmt.Errorf("authentication configuration %s: %w", configFile, err)
		}
		all = append(all, external...)
	}
	return group.NewTokenGroupAdder(tokenunion.New(all...), []string{user.AllAuthenticated}), nil
}

// Requests returns the authenticator of requests.
func Requests(clientCA dynamiccertificates.CAContentProvider, tokens authenticator.Token) authenticator.Request {
	known := requestunion.New(
		group.NewAuthenticatedGroupAdder(authenticator.RequestFunc(vouchedFor)),
		group.NewAuthenticatedGroupAdder(remembering{x509request.NewDynamic(clientCA.VerifyOptions, x509request.CommonNameUserConversion), &sync.Map{}}),
		bearertoken.New(tokens),
		websocket.NewProtocolAuthenticator(tokens),
	)
	var public []apiserver.AnonymousAuthCondition
	for _, path := range publicPaths {
		public = append(public, apiserver.AnonymousAuthCondition{Path: path})
	}
	// Wrong credentials are an error, and never fall through to anonymous.
	return requestunion.NewFailOnError(known, anonymous.NewAuthenticator(public))
}
