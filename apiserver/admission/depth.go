package admission

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apiserver/pkg/admission"

	"wherry.dev/wherry/apiserver/check"
)

// limitDepth holds an object to the depth that bodies are held to. Patches and webhooks can deepen a
// custom resource step by step, and protobuf carries managed fields as text that no filter has seen.
func limitDepth(_ context.Context, a admission.Attributes) error {
	depth := 0
	switch obj := a.GetObject().(type) {
	case *unstructured.Unstructured:
		depth = depthOf(obj.Object)
	case metav1.Object:
		for _, entry := range obj.GetManagedFields() {
			depth = max(depth, check.JSONDepth(entry.FieldsV1.GetRawBytes()))
		}
	}
	if depth > check.MaxDepth {
		return check.TooDeep()
	}
	return nil
}

func depthOf(value any) int {
	below := 0
	switch value := value.(type) {
	case map[string]any:
		for _, child := range value {
			below = max(below, depthOf(child))
		}
	case []any:
		for _, child := range value {
			below = max(below, depthOf(child))
		}
	default:
		return 0
	}
	return below + 1
}
