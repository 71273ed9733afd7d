package apiserver

import (
	"context"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/util/webhook"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
	apiregistrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
)

// fetcher reads the OpenAPI documents of aggregated servers.
type fetcher struct {
	services    webhook.ServiceResolver
	certificate CertFiles
}

func (f fetcher) fetch(ctx context.Context, api *apiregistrationv1.APIService, path string) ([]byte, error) {
	service := api.Spec.Service
	endpoint, err := f.services.ResolveEndpoint(service.Namespace, service.Name, *service.Port)
	if err != nil {
		return nil, err
	}
	client, err := rest.UnversionedRESTClientFor(&rest.Config{
		Host: endpoint.String(), Timeout: 5 * time.Second,
		ContentConfig: rest.ContentConfig{AcceptContentTypes: runtime.ContentTypeJSON, NegotiatedSerializer: scheme.Codecs.WithoutConversion()},
		TLSClientConfig: rest.TLSClientConfig{
			CertFile: f.certificate.Cert, KeyFile: f.certificate.Key, CAData: api.Spec.CABundle,
			Insecure: api.Spec.InsecureSkipTLSVerify, ServerName: service.Name + "." + service.Namespace + ".svc",
		},
		WrapTransport: func(next http.RoundTripper) http.RoundTripper {
			return transport.NewAuthProxyRoundTripper("system:aggregator", "", []string{user.AllAuthenticated}, nil, next)
		},
	})
	if err != nil {
		return nil, err
	}
	return client.Get().AbsPath(path).DoRaw(ctx)
}
