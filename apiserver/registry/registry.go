package registry

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	metainternal "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"wherry.dev/wherry/apiserver/store"
)

// A Registry holds the built-in resources of one server. It is filled before the server starts, and
// only read afterwards.
type Registry struct {
	Scheme  *runtime.Scheme
	Codecs  serializer.CodecFactory
	Backend *store.Backend

	versions []*Version
	stores   map[reflect.Type]rest.Storage
	errs     []error
}

// New returns an empty registry whose kinds are stored in backend.
func New(backend *store.Backend) *Registry {
	scheme := runtime.NewScheme()
	legacy := schema.GroupVersion{Version: "v1"}
	metav1.AddToGroupVersion(scheme, legacy)
	scheme.AddUnversionedTypes(legacy, &metav1.Status{}, &metav1.APIVersions{}, &metav1.APIGroupList{}, &metav1.APIGroup{}, &metav1.APIResourceList{})
	r := &Registry{Scheme: scheme, Codecs: serializer.NewCodecFactory(scheme), Backend: backend, stores: map[reflect.Type]rest.Storage{}}
	r.note(metainternal.RegisterConversions(scheme))
	return r
}

// note keeps a mistake in a declaration for Groups to report, so that declarations need no error handling.
func (r *Registry) note(err error) {
	if err != nil {
		r.errs = append(r.errs, err)
	}
}

// Know registers the types of another group, which a subresource takes or returns.
func (r *Registry) Know(addToScheme func(*runtime.Scheme) error) { r.note(addToScheme(r.Scheme)) }

// A Version is one version of an API group.
type Version struct {
	*Registry
	schema.GroupVersion
	resources map[string]rest.Storage
}

// AddVersion starts a group version whose types addToScheme registers.
func (r *Registry) AddVersion(gv schema.GroupVersion, addToScheme func(*runtime.Scheme) error) *Version {
	r.Know(addToScheme)
	v := &Version{Registry: r, GroupVersion: gv, resources: map[string]rest.Storage{}}
	r.versions = append(r.versions, v)
	return v
}

// Serve adds a resource or subresource with storage of its own.
func (v *Version) Serve(path string, storage rest.Storage) {
	v.resources[path] = storage
	v.asInternal(storage.New())
	if lister, ok := storage.(rest.Lister); ok {
		v.asInternal(lister.NewList())
	}
}

// asInternal makes the type of obj the internal version of its kind.
func (r *Registry) asInternal(obj runtime.Object) {
	gvk := r.kindOf(obj)
	r.Scheme.AddKnownTypeWithName(gvk.GroupKind().WithVersion(runtime.APIVersionInternal), obj)
}

// kindOf returns the kind under which k8s.io/api registers the type of obj.
func (r *Registry) kindOf(obj runtime.Object) schema.GroupVersionKind {
	kinds, _, err := r.Scheme.ObjectKinds(obj)
	if err != nil {
		r.note(err)
		return schema.GroupVersionKind{Version: "unknown", Kind: fmt.Sprintf("%T", obj)}
	}
	return kinds[0]
}

// Groups returns all that was declared, in order, in the form that the apiserver library installs.
func (r *Registry) Groups() ([]*genericapiserver.APIGroupInfo, error) {
	var groups []*genericapiserver.APIGroupInfo
	byName := map[string]*genericapiserver.APIGroupInfo{}
	for _, v := range r.versions {
		group := byName[v.Group]
		if group == nil {
			group = new(genericapiserver.NewDefaultAPIGroupInfo(v.Group, r.Scheme, runtime.NewParameterCodec(r.Scheme), r.Codecs))
			group.NegotiatedSerializer = ownKindOnly{unpooled{group.NegotiatedSerializer}}
			group.PrioritizedVersions = nil
			byName[v.Group] = group
			groups = append(groups, group)
		}
		group.VersionedResourcesStorageMap[v.Version] = maps.Clone(v.resources)
		group.PrioritizedVersions = append(group.PrioritizedVersions, v.GroupVersion)
		slices.SortFunc(group.PrioritizedVersions, func(a, b schema.GroupVersion) int {
			return version.CompareKubeAwareVersionStrings(b.Version, a.Version)
		})
	}
	return groups, errors.Join(r.errs...)
}

// StorageCodec encodes objects of a group version as they are stored: in protobuf.
func (r *Registry) StorageCodec(gv schema.GroupVersion) runtime.Codec {
	format := protobuf.NewSerializer(r.Scheme, r.Scheme)
	internal := schema.GroupVersion{Group: gv.Group, Version: runtime.APIVersionInternal}
	return untypedCodec{r.Codecs.CodecForVersions(format, format, gv, internal)}
}

// untypedCodec clears apiVersion and kind after decoding, as a conversion to an internal type would.
// The items of a list are served without them.
type untypedCodec struct{ runtime.Codec }

func (c untypedCodec) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	obj, gvk, err := c.Codec.Decode(data, defaults, into)
	if err == nil {
		clearKind(obj)
	}
	return obj, gvk, err
}

func clearKind(obj runtime.Object) {
	obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
}

func empty[T runtime.Object]() T {
	return reflect.New(reflect.TypeFor[T]().Elem()).Interface().(T)
}

func overwrite[T runtime.Object](dst, src T) {
	reflect.ValueOf(dst).Elem().Set(reflect.ValueOf(src).Elem())
}
