package registry

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

type largestWrite int

func (w *largestWrite) Write(data []byte) (int, error) {
	*w = max(*w, largestWrite(len(data)))
	return len(data), nil
}

func TestAnswersHoldOneItemAtATimeAndKeepNoBuffer(t *testing.T) {
	r := New(nil)
	r.AddVersion(corev1.SchemeGroupVersion, corev1.AddToScheme)
	groups, err := r.Groups()
	if err != nil {
		t.Fatal(err)
	}
	const itemBytes = 1000
	item := corev1.ConfigMap{Data: map[string]string{"a": strings.Repeat("x", itemBytes)}}
	list, served := &corev1.ConfigMapList{Items: slices.Repeat([]corev1.ConfigMap{item}, 100)}, groups[0].NegotiatedSerializer
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		format, _ := runtime.SerializerInfoForMediaType(served.SupportedMediaTypes(), mediaType)
		encoder := served.EncoderForVersion(format.Serializer, corev1.SchemeGroupVersion)
		if _, pooled := encoder.(runtime.EncoderWithAllocator); pooled {
			t.Errorf("%s: a watch would keep a buffer from the pool", mediaType)
		}
		var largest largestWrite
		if err := encoder.Encode(list, &largest); err != nil || largest < itemBytes || largest > 2*itemBytes {
			t.Errorf("%s: the largest write had %d bytes, want one item's: %v", mediaType, largest, err)
		}
	}
}
