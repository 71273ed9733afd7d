package simnode

import (
	"context"
	"io"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// maxEventBytes is more than any event of a benchmark takes.
const maxEventBytes = 64 << 10

// Listen keeps the watches that an agent has for its network until ctx ends. The server does all its usual work
// for them, but the events are not decoded, since a benchmark's nodes share that server's cores.
func (n *Node) Listen(ctx context.Context) {
	var watches sync.WaitGroup
	defer watches.Wait()
	core := n.client.CoreV1().RESTClient()
	for resource, client := range map[string]rest.Interface{"services": core, "nodes": core, "endpointslices": n.client.DiscoveryV1().RESTClient()} {
		watches.Go(func() {
			options := metav1.ListOptions{Watch: true, AllowWatchBookmarks: true}
			wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
				if stream, err := client.Get().Resource(resource).VersionedParams(&options, scheme.ParameterCodec).Stream(ctx); err == nil {
					if last := lastEvent(stream); len(last) > 0 {
						options.ResourceVersion = versionIn(last)
					}
				}
			}, time.Second, 1, true)
		})
	}
}

func lastEvent(stream io.ReadCloser) []byte {
	frames := protobuf.LengthDelimitedFramer.NewFrameReader(stream)
	defer frames.Close()
	var last []byte
	for buffer := make([]byte, maxEventBytes); ; {
		size, err := frames.Read(buffer)
		if err != nil {
			return last
		}
		last = append(last[:0], buffer[:size]...)
	}
}

// versionIn returns nothing for an error, after which a watch must start afresh.
func versionIn(frame []byte) string {
	var event metav1.WatchEvent
	if event.Unmarshal(frame) != nil {
		return ""
	}
	decoded, _ := runtime.Decode(scheme.Codecs.UniversalDeserializer(), event.Object.Raw)
	if obj, ok := decoded.(metav1.Object); ok {
		return obj.GetResourceVersion()
	}
	return ""
}
