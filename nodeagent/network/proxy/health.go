package proxy

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// A healthCheck answers on a Service's healthCheckNodePort, where a load balancer asks whether this
// node has a ready endpoint.
type healthCheck struct {
	number    int32
	endpoints atomic.Int64
	server    http.Server
	serving   sync.WaitGroup
}

func startHealthCheck(service types.NamespacedName, number int32) (*healthCheck, error) {
	listener, err := net.Listen("tcp4", fmt.Sprintf(":%d", number))
	if err != nil {
		return nil, fmt.Errorf("opening healthCheckNodePort: %w", err)
	}
	h := &healthCheck{number: number}
	h.server.ReadTimeout, h.server.WriteTimeout = 10*time.Second, 10*time.Second
	h.server.Handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		count := h.endpoints.Load()
		w.Header().Set("Content-Type", "application/json")
		if count == 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = fmt.Fprintf(w, `{"service":{"namespace":%q,"name":%q},"localEndpoints":%d}`+"\n", service.Namespace, service.Name, count)
	})
	h.serving.Go(func() { _ = h.server.Serve(listener) })
	return h, nil
}

func (h *healthCheck) count(ports []port) {
	ready := map[netip.Addr]bool{}
	for _, p := range ports {
		for _, e := range p.Endpoints {
			if e.Ready && e.Local {
				ready[e.Addr.Addr()] = true
			}
		}
	}
	h.endpoints.Store(int64(len(ready)))
}

func (h *healthCheck) stop() {
	_ = h.server.Close()
	h.serving.Wait()
}
