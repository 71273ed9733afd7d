package apiserver

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	apimachineryversion "k8s.io/apimachinery/pkg/version"
	webhookinit "k8s.io/apiserver/pkg/admission/plugin/webhook/initializer"
	tokenunion "k8s.io/apiserver/pkg/authentication/token/union"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/apiserver/pkg/server/filters"
	"k8s.io/apiserver/pkg/server/options"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/apiserver/pkg/util/proxy"
	"k8s.io/apiserver/pkg/util/webhook"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/component-base/compatibility"
	aggregator "k8s.io/kube-aggregator/pkg/apiserver"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"wherry.dev/wherry/apiserver/admission"
	"wherry.dev/wherry/apiserver/authn"
	"wherry.dev/wherry/apiserver/authz"
	"wherry.dev/wherry/apiserver/enroll"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/version"
)

// config is what the three servers of the chain share.
type config struct {
	genericapiserver.Config
	slices proxy.EndpointSliceGetter
	// services finds an endpoint for webhooks and aggregated servers. Going straight to it works also on
	// a server whose host has no agent, and so no rules for cluster IPs.
	services    webhook.ServiceResolver
	webhookAuth webhook.AuthenticationInfoResolverWrapper
}

func (s *Server) configure(ctx context.Context) (*config, error) {
	c := &config{Config: *genericapiserver.NewConfig(s.registry.Codecs)}
	c.EffectiveVersion = buildVersion{compatibility.NewEffectiveVersionFromString(version.Kubernetes, "", "")}
	c.PublicAddress = s.opts.Address.AsSlice()
	c.SkipOpenAPIInstallation = true
	c.LongRunningFunc = filters.BasicLongRunningRequestCheck(sets.NewString("watch", "proxy"), sets.NewString("attach", "exec", "proxy", "log", "portforward", cluster.ImageSubresource))
	c.BuildHandlerChainFunc = func(api http.Handler, c *genericapiserver.Config) http.Handler {
		return s.hearQuickly(withFilters(limitBodies(obeyFences(streamCheaply(api)), c), c), c)
	}
	c.AddReadyzChecks(s.storeCheck())
	c.ShutdownWatchTerminationGracePeriod = 500 * time.Millisecond
	loopback := &rest.Config{
		Host: s.opts.LocalURL, BearerToken: rand.Text(), TLSClientConfig: rest.TLSClientConfig{CAData: s.opts.CA},
		ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
		QPS:           -1, DisableCompression: true, WarningHandler: rest.NoWarnings{},
		// By this name the library lets the server's own calls through while it stops, so that requests under way can end.
		UserAgent: "kube-apiserver/" + version.Kubernetes,
	}
	c.LoopbackClientConfig = s.Direct(loopback, nil)
	client, err := kubernetes.NewForConfig(c.LoopbackClientConfig)
	if err != nil {
		return nil, err
	}
	s.informers = informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithTransform(cache.TransformStripManagedFields()))
	c.FlowControl = flowcontrol.New(s.informers, client.FlowcontrolV1(), c.MaxRequestsInFlight+c.MaxMutatingRequestsInFlight)

	if c.slices, err = proxy.NewEndpointSliceIndexerGetter(s.informers.Discovery().V1().EndpointSlices()); err != nil {
		return nil, err
	}
	c.services = aggregator.NewEndpointServiceResolver(s.informers.Core().V1().Services().Lister(), c.slices)
	c.webhookAuth = webhook.NewDefaultAuthenticationInfoResolverWrapper(nil, nil, loopback, c.TracerProvider)

	if err := s.configureAccess(ctx, c, client); err != nil {
		return nil, err
	}
	return c, s.configureAudit(c)
}

// configureAccess sets up all that stands between a connection and the store.
func (s *Server) configureAccess(ctx context.Context, c *config, client kubernetes.Interface) error {
	certificate, err := dynamiccertificates.NewDynamicServingContentFromFiles("serving", s.opts.Serving.Cert, s.opts.Serving.Key)
	if err != nil {
		return fmt.Errorf("loading the serving certificate: %w", err)
	}
	clientCA, err := dynamiccertificates.NewStaticCAContent("clients", s.opts.CA)
	if err != nil {
		return fmt.Errorf("loading the cluster's CA: %w", err)
	}
	c.SecureServing = &genericapiserver.SecureServingInfo{
		Listener: s.opts.Listener, Cert: certificate, ClientCA: clientCA, MinTLSVersion: tls.VersionTLS12, HTTP2MaxStreamsPerConnection: 1000,
	}

	if s.issuer, err = authn.NewIssuer("https://kubernetes.default.svc."+s.opts.Network.Domain, s.opts.TokenKey, s.registry); err != nil {
		return err
	}
	tokens, err := authn.Tokens(ctx, s.issuer, s.opts.AuthenticationConfig)
	if err != nil {
		return err
	}
	s.desk = &enroll.Desk{Registry: s.registry, Authority: s.opts.Authority, Network: s.opts.Network, Addresses: s.opts.Addresses, Servers: s.opts.Servers}
	if s.desk.Tokens, err = join.NewTokens(c.LoopbackClientConfig); err != nil {
		return err
	}
	c.Authentication = genericapiserver.AuthenticationInfo{APIAudiences: []string{s.issuer.URL}, Authenticator: withRoomyStack(authn.Requests(clientCA, tokenunion.New(s.desk, tokens)))}

	rbac, err := authz.NewRBAC(s.informers.Rbac().V1())
	if err != nil {
		return err
	}
	nodes, err := authz.NewNodes(s.registry, s.informers.Core().V1().Pods().Informer())
	if err != nil {
		return err
	}
	c.Authorization.Authorizer = authz.New(nodes, rbac)
	s.declareKinds(c, tokens, rbac)

	chain, err := admission.Options(s.registry, c.Authorization.Authorizer, rbac, s.issuer.URL)
	if err != nil {
		return err
	}
	untyped, err := dynamic.NewForConfig(c.LoopbackClientConfig)
	if err != nil {
		return err
	}
	return chain.ApplyTo(&c.Config, s.informers, client, untyped, utilfeature.DefaultFeatureGate, c.EffectiveVersion,
		webhookinit.NewPluginInitializer(c.webhookAuth, c.services))
}

func (s *Server) configureAudit(c *config) error {
	if s.opts.AuditPolicy == "" {
		return nil
	}
	audit := options.NewAuditOptions()
	audit.PolicyFile, audit.LogOptions.Path = s.opts.AuditPolicy, s.opts.AuditLog
	audit.LogOptions.MaxSize, audit.LogOptions.MaxBackups = 100, 5
	return audit.ApplyTo(&c.Config)
}

// buildVersion reports Wherry's build at /version.
type buildVersion struct{ compatibility.EffectiveVersion }

func (buildVersion) Info() *apimachineryversion.Info { return new(version.Info()) }
