// Package registry turns the declaration of a kind into storage, strategies and subresources.
//
// There are no internal types: each struct of k8s.io/api is also registered as its group's internal
// version, which is the one that the apiserver library converts everything to.
package registry

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/apiserver/table"
)

// An Object is a pointer to the struct of a kind.
type Object interface {
	runtime.Object
	metav1.Object
}

// A Kind declares a stored resource. Only Resource is required.
//
// If the struct has a Status field, the kind has a status subresource, which alone can change it.
type Kind[T Object] struct {
	// Resource is the plural name in URLs.
	Resource      string
	ShortNames    []string
	Categories    []string
	ClusterScoped bool
	// Name is the format of names: a DNS subdomain if nil.
	Name apivalidation.ValidateNameFunc

	// Default fills in unset fields, whenever an object is decoded.
	Default func(T)
	// PrepareCreate and PrepareUpdate set the fields that the server owns.
	PrepareCreate func(ctx context.Context, obj T)
	PrepareUpdate func(obj, old T)
	// Begin is for work that needs I/O or can refuse the request. It runs first; old is nil on creation.
	Begin func(ctx context.Context, obj, old T) error

	// Validate holds for every object; the others hold in addition, for the write that they name.
	Validate       func(f check.Field, obj T)
	ValidateCreate func(f check.Field, obj T)
	ValidateUpdate func(f check.Field, obj, old T)
	ValidateStatus func(f check.Field, obj, old T)
	// Warn returns advice for the client about an object that is accepted.
	Warn func(T) []string

	// Generation makes metadata.generation count the changes outside metadata and status.
	Generation bool
	// StatusOnCreate keeps the status that an object is created with.
	StatusOnCreate bool
	// CreateOnUpdate lets an update create the object.
	CreateOnUpdate bool
	// ConditionalUpdate makes an update name the resource version that it replaces.
	ConditionalUpdate bool

	// AllowDelete can refuse a deletion.
	AllowDelete func(obj T) error
	// GracePeriod returns the seconds that the object has to go. If nil, objects go at once.
	GracePeriod func(obj T, requested *int64) int64
	// OrphanByDefault makes a deletion that names no propagation policy leave the dependents.
	OrphanByDefault bool
	// ReturnDeleted makes a deletion answer with the object instead of a Status.
	ReturnDeleted bool
	// TTL is how long an object lives after its last write. Zero is for ever.
	TTL time.Duration
	// Claims returns what no other object may hold at the same time.
	Claims func(T) (store.Claims, error)

	// Fields returns the values that field selectors can test, beyond name and namespace.
	Fields func(T) fields.Set
	// IndexedField is one of Fields by which many clients watch.
	IndexedField string
	// Row returns the columns of kubectl get: name and age if nil.
	Row func(T) table.Row

	// Parts are subresources, besides status, that each change one part of the object.
	Parts map[string]Part[T]
	// Scale gives the kind a scale subresource.
	Scale func(T) Scale

	// Serve wraps the store, for the few kinds whose verbs differ from the usual.
	Serve func(*Store[T]) rest.Storage
}

// A Part is a subresource that reads and writes the whole object but may change only some of it.
type Part[T Object] struct {
	// Take copies what the subresource may change from the client's object into a copy of the stored one.
	Take     func(into, from T)
	Validate func(f check.Field, obj, old T)
	// Begin is as in Kind.
	Begin func(ctx context.Context, obj, old T) error
	// Ignores names the top-level field for which writers of this part never become managers.
	Ignores string
}

// Scale points into an object that has replicas.
type Scale struct {
	Desired  *int32
	Current  int32
	Selector *metav1.LabelSelector
}

// InAll is the category of the kinds that kubectl get all shows.
var InAll = []string{"all"}

// Default sets a field that has its zero value.
func Default[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// DefaultPtr sets an optional field that is nil.
func DefaultPtr[T any](field **T, value T) {
	if *field == nil {
		*field = &value
	}
}

// AnyName accepts every name that fits in a URL.
func AnyName(name string, prefix bool) []string {
	if prefix {
		return content.IsPathSegmentPrefix(name)
	}
	return content.IsPathSegmentName(name)
}
