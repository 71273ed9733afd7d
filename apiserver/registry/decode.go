package registry

import (
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// ownKindOnly refuses a body of another kind than the request is for, before it is decoded. The library
// decodes first, and some values, such as the quantity 1e-999999999, take hours. Every caller may post a review.
type ownKindOnly struct{ runtime.NegotiatedSerializer }

func (s ownKindOnly) DecoderToVersion(format runtime.Decoder, version runtime.GroupVersioner) runtime.Decoder {
	return s.NegotiatedSerializer.DecoderToVersion(ownKindDecoder{format}, version)
}

type ownKindDecoder struct{ runtime.Decoder }

func (d ownKindDecoder) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	if into != nil {
		// A built-in kind has the name of its Go type.
		want := reflect.TypeOf(into).Elem().Name()
		if _, got, err := d.Decoder.Decode(data, defaults, &runtime.Unknown{}); err == nil && got.Kind != "" && got.Kind != want {
			return nil, got, fmt.Errorf("the request must hold a %s", want)
		}
	}
	return d.Decoder.Decode(data, defaults, into)
}
