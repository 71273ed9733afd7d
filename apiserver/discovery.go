package apiserver

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	crdinformers "k8s.io/apiextensions-api/pkg/client/informers/externalversions/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/discovery/aggregated"
	"k8s.io/apiserver/pkg/endpoints/handlers/negotiation"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/tools/cache"
	apiregistrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	aggregator "k8s.io/kube-aggregator/pkg/apiserver"
	apiserviceclient "k8s.io/kube-aggregator/pkg/client/clientset_generated/clientset/typed/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/controllers/autoregister"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

// The priorities of groups in discovery. Built-in ones count down from the first.
const (
	builtInPriority = 18000
	customPriority  = 1000
)

// installDiscovery lists the server's own groups and custom ones at /apis, and as APIService objects.
func installDiscovery(front *aggregator.APIAggregator, builtIn []schema.GroupVersion, crds crdinformers.CustomResourceDefinitionInformer) error {
	server := front.GenericAPIServer
	client, err := apiserviceclient.NewForConfig(server.LoopbackClientConfig)
	if err != nil {
		return err
	}
	registrar := autoregister.NewAutoRegisterController(front.APIRegistrationInformers.Apiregistration().V1().APIServices(), client)
	for i, gv := range builtIn {
		// The built-in metrics have no APIService, so that installing metrics-server finds its name free.
		if gv.Group != metricsv1beta1.GroupName {
			priority := builtInPriority - 10*i
			server.AggregatedDiscoveryGroupManager.SetGroupVersionPriority(metav1.GroupVersion(gv), priority, 15)
			registrar.AddAPIServiceToSync(localAPIService(gv, int32(priority), 15))
		}
	}
	custom := &customVersions{crds: crds, registrar: registrar, builtIn: builtIn}
	handler, err := crds.Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(any) { custom.sync() }, UpdateFunc: func(_, _ any) { custom.sync() }, DeleteFunc: func(any) { custom.sync() },
	})
	if err != nil {
		return err
	}

	paths, all := server.Handler.NonGoRestfulMux, server.AggregatedDiscoveryGroupManager
	paths.Unregister("/apis")
	paths.Handle("/apis", aggregated.WrapAggregatedDiscoveryToHandler(plainDiscovery(server), all, nil))

	return server.AddPostStartHook("register-api-services", func(ctx genericapiserver.PostStartHookContext) error {
		go func() {
			// Before it knows the definitions, the registrar would delete their APIServices.
			if cache.WaitForCacheSync(ctx.Done(), handler.HasSynced) {
				registrar.Run(2, ctx.Done())
			}
		}()
		return nil
	})
}

func localAPIService(gv schema.GroupVersion, groupPriority, versionPriority int32) *apiregistrationv1.APIService {
	return &apiregistrationv1.APIService{
		Name: gv.Version + "." + gv.Group,
		Spec: apiregistrationv1.APIServiceSpec{Group: gv.Group, Version: gv.Version, GroupPriorityMinimum: groupPriority, VersionPriority: versionPriority},
	}
}

// customVersions keeps an APIService for each version that a definition serves.
type customVersions struct {
	crds       crdinformers.CustomResourceDefinitionInformer
	registrar  autoregister.AutoAPIServiceRegistration
	builtIn    []schema.GroupVersion
	registered sets.Set[schema.GroupVersion]
}

func (c *customVersions) sync() {
	served := sets.New[schema.GroupVersion]()
	crds, _ := c.crds.Lister().List(labels.Everything()) // A lister cannot fail.
	for _, crd := range crds {
		for _, version := range crd.Spec.Versions {
			if version.Served {
				served.Insert(schema.GroupVersion{Group: crd.Spec.Group, Version: version.Name})
			}
		}
	}
	served.Delete(c.builtIn...)
	for gv := range served.Difference(c.registered) {
		c.registrar.AddAPIServiceToSync(localAPIService(gv, customPriority, 100))
	}
	for gv := range c.registered.Difference(served) {
		c.registrar.RemoveAPIServiceToSync(gv.Version + "." + gv.Group)
	}
	c.registered = served
}

// plainDiscovery derives the old form of /apis from the aggregated one, so the two always agree. The
// aggregator's own is made from APIService objects, which lag behind at start.
func plainDiscovery(server *genericapiserver.GenericAPIServer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		inner, answer := r.Clone(r.Context()), httptest.NewRecorder()
		inner.Header = http.Header{"Accept": {discovery.AcceptV2}}
		server.AggregatedDiscoveryGroupManager.ServeHTTP(answer, inner)
		var all apidiscoveryv2.APIGroupDiscoveryList
		if err := json.Unmarshal(answer.Body.Bytes(), &all); err != nil {
			responsewriters.InternalError(w, r, err)
			return
		}
		list := &metav1.APIGroupList{}
		for _, item := range all.Items {
			group := metav1.APIGroup{Name: item.Name}
			for _, v := range item.Versions {
				group.Versions = append(group.Versions, metav1.GroupVersionForDiscovery{GroupVersion: item.Name + "/" + v.Version, Version: v.Version})
			}
			if len(group.Versions) > 0 {
				group.PreferredVersion = group.Versions[0]
				list.Groups = append(list.Groups, group)
			}
		}
		responsewriters.WriteObjectNegotiated(server.Serializer, negotiation.DefaultEndpointRestrictions, schema.GroupVersion{}, w, r, http.StatusOK, list, false)
	})
}
