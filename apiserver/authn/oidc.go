package authn

import (
	"context"
	"errors"
	"fmt"
	"os"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/apis/apiserver/install"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	authenticationcel "k8s.io/apiserver/pkg/authentication/cel"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/apiserver/plugin/pkg/authenticator/token/oidc"
)

// oidcAuthenticators reads an AuthenticationConfiguration.
func oidcAuthenticators(ctx context.Context, file, ownIssuer string) ([]authenticator.Token, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	install.Install(scheme)
	var config apiserver.AuthenticationConfiguration
	if err := runtime.DecodeInto(serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDecoder(), data, &config); err != nil {
		return nil, err
	}
	if config.Anonymous != nil {
		return nil, errors.New("anonymous cannot be configured: only health and version are public")
	}
	compiler := authenticationcel.NewDefaultCompiler()
	if err := validation.ValidateAuthenticationConfiguration(compiler, &config, []string{ownIssuer}).ToAggregate(); err != nil {
		return nil, err
	}
	var all []authenticator.Token
	for _, jwt := range config.JWT {
		options := oidc.Options{JWTAuthenticator: jwt, Compiler: compiler, SupportedSigningAlgs: oidc.AllValidSigningAlgorithms(), DisallowedIssuers: []string{ownIssuer}}
		if ca := jwt.Issuer.CertificateAuthority; ca != "" {
			if options.CAContentProvider, err = dynamiccertificates.NewStaticCAContent("oidc", []byte(ca)); err != nil {
				return nil, fmt.Errorf("issuer %s: %w", jwt.Issuer.URL, err)
			}
		}
		tokens, err := oidc.New(ctx, options)
		if err != nil {
			return nil, fmt.Errorf("issuer %s: %w", jwt.Issuer.URL, err)
		}
		all = append(all, authenticator.WrapAudienceAgnosticToken([]string{ownIssuer}, tokens))
	}
	return all, nil
}
