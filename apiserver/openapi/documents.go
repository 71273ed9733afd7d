package openapi

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/emicklei/go-restful/v3"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	crdlisters "k8s.io/apiextensions-api/pkg/client/listers/apiextensions/v1"
	crdhelpers "k8s.io/apiextensions-apiserver/pkg/apihelpers"
	crdbuilder "k8s.io/apiextensions-apiserver/pkg/controller/openapi/builder"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"
	apiregistrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	apiservicehelper "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"
	apiservicelisters "k8s.io/kube-aggregator/pkg/client/listers/apiregistration/v1"
	"k8s.io/kube-openapi/pkg/aggregator"
	"k8s.io/kube-openapi/pkg/builder"
	"k8s.io/kube-openapi/pkg/builder3"
	"k8s.io/kube-openapi/pkg/common/restfuladapter"
	"k8s.io/kube-openapi/pkg/handler"
	"k8s.io/kube-openapi/pkg/spec3"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

// Sources are the three places where the API comes from.
type Sources struct {
	Definitions Definitions
	BuiltIn     []*restful.WebService
	CRDs        crdlisters.CustomResourceDefinitionLister
	APIServices apiservicelisters.APIServiceLister
	// Fetch gets a path from the server behind an APIService.
	Fetch func(ctx context.Context, service *apiregistrationv1.APIService, path string) ([]byte, error)
}

// A section is what is served under one path, such as apis/apps/v1.
type section struct {
	version string
	builtIn []*restful.WebService
	crds    []*apiextensionsv1.CustomResourceDefinition
	remote  *apiregistrationv1.APIService
}

// sections returns the API as it is now, by path. It builds no schema.
func (s Sources) sections() map[string]section {
	all := map[string]section{}
	for _, service := range s.BuiltIn {
		path := strings.Trim(service.RootPath(), "/")
		all[path] = section{builtIn: append(all[path].builtIn, service)}
	}
	crds, _ := s.CRDs.List(labels.Everything()) // A lister cannot fail.
	slices.SortFunc(crds, func(a, b *apiextensionsv1.CustomResourceDefinition) int { return cmp.Compare(a.Name, b.Name) })
	for _, crd := range crds {
		for _, version := range crd.Spec.Versions {
			path := "apis/" + crd.Spec.Group + "/" + version.Name
			if version.Served && crdhelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established) && all[path].builtIn == nil {
				all[path] = section{version: version.Name, crds: append(all[path].crds, crd)}
			}
		}
	}
	services, _ := s.APIServices.List(labels.Everything())
	for _, service := range services {
		if service.Spec.Service != nil && apiservicehelper.IsAPIServiceConditionTrue(service, apiregistrationv1.Available) {
			all["apis/"+service.Spec.Group+"/"+service.Spec.Version] = section{remote: service}
		}
	}
	return all
}

// identity changes when the section's document may have, short of a new binary.
func (c section) identity() string {
	var text strings.Builder
	for _, crd := range c.crds {
		fmt.Fprintln(&text, crd.UID, crd.Generation)
	}
	if c.remote != nil {
		fmt.Fprintln(&text, c.remote.UID, c.remote.ResourceVersion)
	}
	return text.String()
}

func (s Sources) buildV3(ctx context.Context, path string, c section) ([]byte, error) {
	if c.remote != nil {
		return s.Fetch(ctx, c.remote, v3Root+"/"+path)
	}
	if c.builtIn != nil {
		document, err := builder3.BuildOpenAPISpecFromRoutes(restfuladapter.AdaptWebServices(c.builtIn), s.Definitions.V3())
		if err != nil {
			return nil, err
		}
		return json.Marshal(document)
	}
	var parts []*spec3.OpenAPI
	for _, crd := range c.crds {
		part, err := crdbuilder.BuildOpenAPIV3(crd, c.version, crdbuilder.Options{})
		if err != nil {
			return nil, fmt.Errorf("describing %s: %w", crd.Name, err)
		}
		parts = append(parts, part)
	}
	document, err := crdbuilder.MergeSpecsV3(parts...)
	if err != nil {
		return nil, err
	}
	return json.Marshal(document)
}

func (s Sources) buildV2(ctx context.Context, sections map[string]section) ([]byte, error) {
	document, err := builder.BuildOpenAPISpecFromRoutes(restfuladapter.AdaptWebServices(s.BuiltIn), s.Definitions.v2())
	if err != nil {
		return nil, err
	}
	var custom []*spec.Swagger
	for path, c := range sections {
		for _, crd := range c.crds {
			part, err := crdbuilder.BuildOpenAPIV2(crd, c.version, crdbuilder.Options{V2: true})
			if err != nil {
				return nil, fmt.Errorf("describing %s: %w", crd.Name, err)
			}
			custom = append(custom, part)
		}
		if c.remote != nil {
			// One server without a description must not take away everybody's.
			if err := s.mergeRemote(ctx, document, path, c.remote); err != nil {
				klog.FromContext(ctx).V(1).Info("An aggregated server is left out of OpenAPI v2", "apiService", c.remote.Name, "cause", err)
			}
		}
	}
	if document, err = crdbuilder.MergeSpecs(document, custom...); err != nil {
		return nil, err
	}
	document.Definitions = handler.PruneDefaults(document.Definitions)
	return json.Marshal(document)
}

func (s Sources) mergeRemote(ctx context.Context, into *spec.Swagger, path string, service *apiregistrationv1.APIService) error {
	data, err := s.Fetch(ctx, service, v2Path)
	if err != nil {
		return err
	}
	var remote spec.Swagger
	if err := json.Unmarshal(data, &remote); err != nil {
		return err
	}
	return aggregator.MergeSpecsIgnorePathConflictRenamingDefinitionsAndParameters(into, aggregator.FilterSpecByPathsWithoutSideEffects(&remote, []string{"/" + path + "/"}))
}
