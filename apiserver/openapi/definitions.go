// Package openapi describes the API in OpenAPI v2 and v3. The apiserver library builds every document
// at start and keeps it as a tree, which takes more memory than the rest of an idle server. Here a
// document is built when a client first asks for it, and kept only as compressed bytes.
package openapi

import (
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	endpointsopenapi "k8s.io/apiserver/pkg/endpoints/openapi"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"wherry.dev/wherry/apiserver/openapi/generated"
)

const kindsExtension = "x-kubernetes-group-version-kind"

// Definitions makes the configurations from which the library builds schemas. Each holds all of them,
// so callers drop it when they are done.
type Definitions struct {
	Schemes []*runtime.Scheme
	Version string
}

// V3 returns the configuration for OpenAPI v3, and for server-side apply.
func (d Definitions) V3() *common.OpenAPIV3Config {
	namer := endpointsopenapi.NewDefinitionNamer(d.Schemes...)
	config := genericapiserver.DefaultOpenAPIV3Config(generated.GetOpenAPIDefinitions, namer)
	config.Info, config.GetDefinitionName = d.info(), withoutInternalVersions(namer)
	return config
}

func (d Definitions) v2() *common.Config {
	namer := endpointsopenapi.NewDefinitionNamer(d.Schemes...)
	config := genericapiserver.DefaultOpenAPIConfig(generated.GetOpenAPIDefinitions, namer)
	config.Info, config.GetDefinitionName = d.info(), withoutInternalVersions(namer)
	return config
}

func (d Definitions) info() *spec.Info {
	return &spec.Info{Title: "Kubernetes", Version: d.Version}
}

// withoutInternalVersions hides that each type also serves as its own internal version.
func withoutInternalVersions(namer *endpointsopenapi.DefinitionNamer) func(string) (string, spec.Extensions) {
	return func(name string) (string, spec.Extensions) {
		name, extensions := namer.GetDefinitionName(name)
		if kinds, ok := extensions[kindsExtension].([]any); ok {
			extensions[kindsExtension] = slices.DeleteFunc(kinds, func(kind any) bool {
				return kind.(map[string]any)["version"] == runtime.APIVersionInternal
			})
		}
		return name, extensions
	}
}
