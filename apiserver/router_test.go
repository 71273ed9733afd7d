package apiserver

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
	"pgregory.net/rapid"
)

func TestTheRouterChoosesAsTheLibraryDoes(t *testing.T) {
	service := new(restful.WebService).Path("/api/v1").Produces("application/json")
	for _, path := range []string{
		"namespaces", "namespaces/{name}", "namespaces/{name}/status", "watch/namespaces/{name}", "pods", "watch/pods", "nodes/{name}", "nodes/{name}/status",
		"namespaces/{namespace}/pods", "namespaces/{namespace}/pods/{name}", "namespaces/{namespace}/pods/{name}/status",
		"namespaces/{namespace}/pods/{name}/proxy", "namespaces/{namespace}/pods/{name}/proxy/{path:*}", "watch/namespaces/{namespace}/pods",
	} {
		for _, route := range []*restful.RouteBuilder{service.GET(path), service.PUT(path).Consumes("application/json")} {
			service.Route(route.To(func(*restful.Request, *restful.Response) {}))
		}
	}
	services, remembering := []*restful.WebService{service}, newRouter()
	parser := request.RequestInfoFactory{APIPrefixes: sets.NewString("api"), GrouplessAPIPrefixes: sets.NewString("api")}
	words := rapid.SampledFrom([]string{"namespaces", "pods", "nodes", "status", "watch", "proxy", "a", "", "..", "{name}"})
	formats := rapid.SampledFrom([]string{"application/json", "application/json", "text/plain"})
	rapid.Check(t, func(t *rapid.T) {
		for range 100 {
			target := rapid.SampledFrom([]string{"/api/v1/", "/api/v1/namespaces/a/pods/"}).Draw(t, "start") + strings.Join(rapid.SliceOfN(words, 0, 4).Draw(t, "path"), "/")
			target += rapid.SampledFrom([]string{"", "?fieldSelector=metadata.name%3Da"}).Draw(t, "query")
			r := httptest.NewRequestWithContext(t.Context(), rapid.SampledFrom([]string{http.MethodGet, http.MethodPut}).Draw(t, "method"), target, nil)
			r.Header = http.Header{"Content-Type": {formats.Draw(t, "type")}, "Accept": {formats.Draw(t, "accept")}}
			info, err := parser.NewRequestInfo(r)
			if err != nil {
				continue // The server refuses it before any router.
			}
			r = r.WithContext(request.WithRequestInfo(r.Context(), info))
			_, want, wantErr := restful.CurlyRouter{}.SelectRoute(services, r)
			_, got, err := remembering.SelectRoute(services, r)
			if (err == nil) != (wantErr == nil) || (err == nil && got.String() != want.String()) {
				t.Fatalf("%s %s: got %v, %v, want %v, %v", r.Method, target, got, err, want, wantErr)
			}
		}
	})
	if remembering.chosen.Len() == 0 {
		t.Error("no choice was remembered")
	}
}
