// Package scale reads and sets the size of anything that has a scale subresource.
package scale

import (
	"context"
	"fmt"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/controllers/internal/control"
)

// A Target names something that can be scaled.
type Target struct{ APIVersion, Kind, Namespace, Name string }

func (t Target) request(m *control.Manager, r *rest.Request) (*rest.Request, error) {
	kind, ok := m.Kinds.Get(schema.FromAPIVersionAndKind(t.APIVersion, t.Kind).GroupKind())
	if !ok || !kind.Namespaced {
		return nil, fmt.Errorf("no namespaced kind %q is served for %q", t.Kind, t.APIVersion)
	}
	root := "/apis/" + kind.Group
	if kind.Group == "" {
		root = "/api"
	}
	return r.AbsPath(root, kind.Version).Namespace(t.Namespace).Resource(kind.Resource.Resource).Name(t.Name).SubResource("scale"), nil
}

// Get reads a target's scale.
func Get(ctx context.Context, m *control.Manager, t Target) (*autoscalingv1.Scale, error) {
	r, err := t.request(m, m.Kinds.Discovery.RESTClient().Get())
	if err != nil {
		return nil, err
	}
	var scale autoscalingv1.Scale
	return &scale, control.Decode(ctx, r, &scale)
}

// Set resizes a target, provided that it still has the size that was read.
func Set(ctx context.Context, m *control.Manager, t Target, from, to int32) error {
	r, err := t.request(m, m.Kinds.Discovery.RESTClient().Patch(types.JSONPatchType))
	if err != nil {
		return err
	}
	return r.Body(fmt.Appendf(nil, `[{"op":"test","path":"/spec/replicas","value":%d},{"op":"add","path":"/spec/replicas","value":%d}]`, from, to)).Do(ctx).Error()
}
