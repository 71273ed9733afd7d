package registry

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"
)

// A Connection is a subresource that hands the request to another server. O holds its query parameters.
type Connection[O runtime.Object] struct {
	Path    string
	Methods []string
	// Subpaths passes what follows the subresource in the URL as the parameter "path".
	Subpaths bool
	Connect  func(ctx context.Context, name string, options O, responder rest.Responder) (http.Handler, error)
}

// AddConnection serves a connection.
func AddConnection[O runtime.Object](v *Version, c Connection[O]) {
	AddQuery[O](v)
	v.Serve(c.Path, connectionStore[O]{c})
}

type connectionStore[O runtime.Object] struct{ c Connection[O] }

func (connectionStore[O]) New() runtime.Object        { return empty[O]() }
func (connectionStore[O]) Destroy()                   {}
func (s connectionStore[O]) ConnectMethods() []string { return s.c.Methods }

func (s connectionStore[O]) NewConnectOptions() (runtime.Object, bool, string) {
	if s.c.Subpaths {
		return empty[O](), true, "path"
	}
	return empty[O](), false, ""
}

func (s connectionStore[O]) Connect(ctx context.Context, name string, options runtime.Object, responder rest.Responder) (http.Handler, error) {
	return s.c.Connect(ctx, name, options.(O), responder)
}

// AddQuery teaches the scheme to read the options O from a URL's query, by the JSON names of its fields.
func AddQuery[O runtime.Object](v *Version) {
	v.asInternal(empty[O]())
	v.note(v.Scheme.AddConversionFunc(&url.Values{}, empty[O](), func(in, out any, _ conversion.Scope) error {
		return decodeQuery(*in.(*url.Values), out.(O))
	}))
}

func decodeQuery(query url.Values, options runtime.Object) error {
	for field, value := range reflect.ValueOf(options).Elem().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if texts := query[name]; name != "" && len(texts) > 0 {
			if err := decodeParameter(texts, value.Addr().Interface()); err != nil {
				return fmt.Errorf("parameter %q: %w", name, err)
			}
		}
	}
	return nil
}

func decodeParameter(texts []string, target any) error {
	switch target := target.(type) {
	case *string:
		*target = texts[0]
	case **string:
		*target = &texts[0]
	case *[]string:
		*target = texts
	case *bool:
		return runtime.Convert_Slice_string_To_bool(&texts, target, nil)
	case **int64:
		*target = new(int64)
		return runtime.Convert_Slice_string_To_int64(&texts, *target, nil)
	case **metav1.Time:
		return metav1.Convert_Slice_string_To_Pointer_v1_Time(&texts, target, nil)
	case *[]int32:
		for text := range strings.SplitSeq(strings.Join(texts, ","), ",") {
			port, err := strconv.ParseUint(text, 10, 16)
			if err != nil {
				return err
			}
			*target = append(*target, int32(port))
		}
	default:
		return fmt.Errorf("cannot be read into a %T", target)
	}
	return nil
}
