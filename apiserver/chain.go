package apiserver

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/emicklei/go-restful/v3"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/apiserver"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/endpoints/discovery/aggregated"
	genericfilters "k8s.io/apiserver/pkg/endpoints/filters"
	genericapiserver "k8s.io/apiserver/pkg/server"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
	"k8s.io/apiserver/pkg/util/notfoundhandler"
	apiregistrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	aggregator "k8s.io/kube-aggregator/pkg/apiserver"
	aggregatorscheme "k8s.io/kube-aggregator/pkg/apiserver/scheme"

	"wherry.dev/wherry/apiserver/openapi"
	"wherry.dev/wherry/internal/join"
	"wherry.dev/wherry/internal/version"
)

// chain builds the three servers, and returns the one in front. A request that one does not know goes
// to the next: aggregator, built-in kinds, custom resources.
func (s *Server) chain(c *config) (*genericapiserver.GenericAPIServer, error) {
	definitions := openapi.Definitions{
		Schemes: []*runtime.Scheme{s.registry.Scheme, apiextensions.Scheme, aggregatorscheme.Scheme},
		Version: version.Info().GitVersion,
	}
	c.OpenAPIV3Config = definitions.V3()
	c.AggregatedDiscoveryGroupManager = aggregated.NewResourceManager("apis")
	// Once server-side apply has its schemas, nothing needs the definitions. The library's function holds them too.
	defer func() { c.OpenAPIV3Config.Definitions, c.OpenAPIV3Config.GetOperationIDAndTagsFromRoute = nil, nil }()

	custom, err := (&apiextensions.Config{
		GenericConfig: s.libraryConfig(c, apiextensions.Codecs, apiextensionsv1.SchemeGroupVersion),
		ExtraConfig: apiextensions.ExtraConfig{
			CRDRESTOptionsGetter: s.registry.Backend.Custom(), MasterCount: 1, ServiceResolver: c.services, AuthResolverWrapper: c.webhookAuth,
		},
	}).Complete().New(genericapiserver.NewEmptyDelegateWithCustomHandler(notfoundhandler.New(c.Serializer, genericfilters.NoMuxAndDiscoveryIncompleteKey)))
	if err != nil {
		return nil, fmt.Errorf("assembling the server of custom resources: %w", err)
	}

	frontConfig := s.libraryConfig(c, aggregatorscheme.Codecs, apiregistrationv1.SchemeGroupVersion)
	builtIn, groupVersions, err := s.builtInServer(c, custom.GenericAPIServer)
	if err != nil {
		return nil, fmt.Errorf("assembling the server of built-in kinds: %w", err)
	}

	front, err := (&aggregator.Config{
		GenericConfig: frontConfig,
		ExtraConfig: aggregator.ExtraConfig{
			ProxyClientCertFile: s.opts.FrontProxyClient.Cert, ProxyClientKeyFile: s.opts.FrontProxyClient.Key,
			ServiceResolver: c.services, RejectForwardingRedirects: true,
		},
	}).Complete().NewWithDelegate(builtIn)
	if err != nil {
		return nil, fmt.Errorf("assembling the aggregator: %w", err)
	}
	server := front.GenericAPIServer
	// Streams such as logs -f never end by themselves.
	server.ShutdownTimeout = 200 * time.Millisecond

	crds := custom.Informers.Apiextensions().V1().CustomResourceDefinitions()
	groupVersions = append(groupVersions, apiextensionsv1.SchemeGroupVersion)
	if err := installDiscovery(front, groupVersions, crds); err != nil {
		return nil, fmt.Errorf("setting up discovery: %w", err)
	}
	routes := describedRoutes(builtIn, custom.GenericAPIServer, server)
	slimRoutes(routes)
	openapi.Install(server.Handler.NonGoRestfulMux, openapi.Sources{
		Definitions: definitions,
		BuiltIn:     routes,
		CRDs:        crds.Lister(),
		APIServices: front.APIRegistrationInformers.Apiregistration().V1().APIServices().Lister(),
		Fetch:       fetcher{services: c.services, certificate: s.opts.FrontProxyClient}.fetch,
	})
	return server, nil
}

// libraryConfig configures one of the two servers whose only kind comes with its library.
func (s *Server) libraryConfig(c *config, codecs serializer.CodecFactory, served schema.GroupVersion) *genericapiserver.RecommendedConfig {
	own := c.Config
	own.PostStartHooks = nil
	own.MergedResourceConfig = serverstorage.NewResourceConfig()
	own.MergedResourceConfig.EnableVersions(served)
	own.RESTOptionsGetter = s.registry.Backend.BuiltIn(codecs.LegacyCodec(served), served, nil)
	own.EquivalentResourceRegistry = runtime.NewEquivalentResourceRegistry()
	return &genericapiserver.RecommendedConfig{Config: own, SharedInformerFactory: s.informers}
}

func (s *Server) builtInServer(c *config, next genericapiserver.DelegationTarget) (*genericapiserver.GenericAPIServer, []schema.GroupVersion, error) {
	groups, err := s.registry.Groups()
	if err != nil {
		return nil, nil, err
	}
	// This tells webhooks that the two Event APIs, and the two versions of autoscalers, are one resource each.
	c.EquivalentResourceRegistry = runtime.NewEquivalentResourceRegistryWithIdentity(func(resource schema.GroupResource) string { return resource.Resource })
	server, err := c.Complete(s.informers).New("wherry", next)
	if err != nil {
		return nil, nil, err
	}
	server.Handler.GoRestfulContainer.Router(newRouter())
	if err := server.InstallLegacyAPIGroup(genericapiserver.DefaultLegacyAPIPrefix, groups[0]); err != nil {
		return nil, nil, err
	}
	if err := server.InstallAPIGroups(groups[1:]...); err != nil {
		return nil, nil, err
	}
	var served []schema.GroupVersion
	for _, group := range groups {
		group.StaticOpenAPISpec = nil
		served = append(served, group.PrioritizedVersions...)
	}
	for path, handler := range s.issuer.Discovery("https://" + server.ExternalAddress) {
		server.Handler.NonGoRestfulMux.Handle(path, handler)
	}
	server.Handler.NonGoRestfulMux.UnlistedHandle(join.Path, s.desk)
	server.Handler.NonGoRestfulMux.UnlistedHandleFunc(ProbePath, s.serveProbe)
	return server, served, nil
}

// describedRoutes returns the routes of all servers, with those that each has, such as /version, once.
func describedRoutes(servers ...*genericapiserver.GenericAPIServer) []*restful.WebService {
	byPath := map[string]*restful.WebService{}
	for _, server := range servers {
		for _, service := range server.Handler.GoRestfulContainer.RegisteredWebServices() {
			byPath[service.RootPath()] = service
		}
	}
	return slices.Collect(maps.Values(byPath))
}
