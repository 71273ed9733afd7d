package apiserver

import (
	"reflect"

	"github.com/emicklei/go-restful/v3"
)

// slimRoutes frees about 10 MiB of heap. Each of a thousand routes has its own copy of the descriptions
// of its parameters, and a compiled regular expression that only another of the library's routers would use.
func slimRoutes(services []*restful.WebService) {
	type key struct {
		name, description string
		kind              int
	}
	shared := map[key]*restful.Parameter{}
	for _, service := range services {
		// These are the service's own, since its routes are not dynamic.
		routes := service.Routes()
		for i := range routes {
			for j, parameter := range routes[i].ParameterDocs {
				data := parameter.Data()
				k := key{data.Name, data.Description, data.Kind}
				if first := shared[k]; first != nil && reflect.DeepEqual(first.Data(), data) {
					routes[i].ParameterDocs[j] = first
				} else {
					shared[k] = parameter
				}
			}
			// The library offers no way to do without it.
			if field := reflect.ValueOf(&routes[i]).Elem().FieldByName("pathExpr"); field.IsValid() {
				reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem().SetZero()
			}
		}
	}
}
