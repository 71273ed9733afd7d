package apiserver

import (
	"net/http"
	"path"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/utils/lru"
)

const (
	rememberedRoutes = 1024
	// maxRememberedHeaders is longer than what any known client says of formats.
	maxRememberedHeaders = 512
)

// A router remembers the library's choice for requests that differ only in namespace and name. The library
// compares each request with every route of its API group, which is a twentieth of a small write.
type router struct {
	restful.CurlyRouter
	chosen *lru.Cache
}

type routeKey struct{ method, pattern, contentType, accept string }

type routeChoice struct {
	service *restful.WebService
	route   *restful.Route
}

func newRouter() router { return router{chosen: lru.New(rememberedRoutes)} }

func (r router) SelectRoute(services []*restful.WebService, req *http.Request) (*restful.WebService, *restful.Route, error) {
	key := routeKey{req.Method, patternOf(req), req.Header.Get("Content-Type"), req.Header.Get("Accept")}
	if known, ok := r.chosen.Get(key); ok {
		return known.(routeChoice).service, known.(routeChoice).route, nil
	}
	service, route, err := r.CurlyRouter.SelectRoute(services, req)
	if err == nil && route.Path == key.pattern && len(key.contentType)+len(key.accept) <= maxRememberedHeaders {
		r.chosen.Add(key, routeChoice{service, new(*route)}) // The original would hold the library's whole list of candidates.
	}
	return service, route, err
}

// patternOf returns a request's path as a route would state it, or nothing unless the path is in its plainest form.
func patternOf(req *http.Request) string {
	info, ok := request.RequestInfoFrom(req.Context())
	if !ok || !info.IsResourceRequest {
		return ""
	}
	build := func(namespace, name string) string {
		var scope string
		if info.Namespace != "" && info.Resource != "namespaces" {
			scope = "namespaces/" + namespace
		}
		if len(info.Parts) < 2 { // A name may also come from a selector.
			name = ""
		}
		return path.Join("/", info.APIPrefix, info.APIGroup, info.APIVersion, scope, info.Resource, name, info.Subresource)
	}
	if build(info.Namespace, info.Name) != req.URL.Path {
		return ""
	}
	return build("{namespace}", "{name}")
}
