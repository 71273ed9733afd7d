package registry

import "k8s.io/apimachinery/pkg/runtime"

// unpooled keeps its encoders from the library's pool of buffers. Those grow to twice the largest answer that they have
// held, and a watch keeps the one that it draws, though a change is encoded once for all. The library has encoders of its
// own for tables, bare metadata and custom resources, which still draw from the pool.
type unpooled struct{ runtime.NegotiatedSerializer }

func (s unpooled) EncoderForVersion(format runtime.Encoder, version runtime.GroupVersioner) runtime.Encoder {
	return struct{ runtime.Encoder }{s.NegotiatedSerializer.EncoderForVersion(format, version)}
}
