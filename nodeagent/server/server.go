// Package server is the agent's port: logs, streams and metrics on kubelet's paths, for callers whom the API
// server both recognises and allows.
package server

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/engine"
	"wherry.dev/wherry/nodeagent/pods"
	"wherry.dev/wherry/nodeagent/stats"
)

// Pods finds the node's pods.
type Pods interface {
	Pods() []*pods.Pod
	Lookup(ctx context.Context, namespace, name string) *pods.Pod
}

// A Server answers for one node.
type Server struct {
	Guard   *Guard
	Pods    Pods
	Streams engine.Streams
	Images  engine.Images
	Stats   *stats.Collector
}

// Serve serves until the context ends, which also ends every stream.
func (s *Server) Serve(ctx context.Context, l net.Listener, certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)) error {
	server := &http.Server{
		Handler: s.Handler(),
		// A certificate is checked with each request, as a caller may send a token instead.
		TLSConfig:         &tls.Config{GetCertificate: certificate, ClientAuth: tls.RequestClientCert, MinVersion: tls.VersionTLS12},
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 90 * time.Second,
		// A stranger must not be able to fill the log with failed handshakes.
		ErrorLog: log.New(io.Discard, "", 0),
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.ServeTLS(l, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serving on %s: %w", l.Addr(), err)
	}
	return nil
}

// Handler routes requests. Each route names the right on the Node that it takes.
func (s *Server) Handler() http.Handler {
	mux := http.NewServeMux()
	read := func(path, subresource string, h http.HandlerFunc) {
		mux.Handle("GET "+path, s.Guard.require("get", subresource, h))
	}
	// A stream takes "create" whatever its method, since a WebSocket opens with GET and `get` is granted to monitors.
	stream := func(path string, h http.HandlerFunc) { mux.Handle(path, s.Guard.require("create", "proxy", h)) }

	read("/containerLogs/{namespace}/{pod}/{container}", "proxy", s.logs)
	stream("/exec/{namespace}/{pod}/{container}", s.exec)
	stream("/attach/{namespace}/{pod}/{container}", s.attach)
	stream("/portForward/{namespace}/{pod}", s.portForward)
	stream(cluster.BuiltImagesPath+"{image...}", s.builtImage)
	read("/pods", "proxy", s.list)
	read("/healthz", "proxy", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") })
	read("/stats/summary", "stats", func(w http.ResponseWriter, r *http.Request) {
		writeJSON(w, s.Stats.Summary(r.Context(), r.FormValue("only_cpu_and_memory") == "true"))
	})
	read("/metrics", "metrics", metrics(s.Stats.Agent(), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})))
	read("/metrics/resource", "metrics", metrics(s.Stats.Resource()))
	read("/metrics/cadvisor", "metrics", metrics(s.Stats.CAdvisor()))
	mux.Handle("/", s.Guard.require("get", "proxy", http.NotFound))
	return mux
}

func metrics(sources ...prometheus.Collector) http.HandlerFunc {
	registry := prometheus.NewRegistry()
	registry.MustRegister(sources...)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}).ServeHTTP
}

func (s *Server) list(w http.ResponseWriter, _ *http.Request) {
	list := corev1.PodList{APIVersion: "v1", Kind: "PodList", Items: []corev1.Pod{}}
	for _, pod := range s.Pods.Pods() {
		list.Items = append(list.Items, *pod.Pod)
	}
	writeJSON(w, &list)
}

func writeJSON[T any](w http.ResponseWriter, value *T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // It fails only if the caller has gone.
}

// pod returns the pod that a request names, or answers the request and returns nil.
func (s *Server) pod(w http.ResponseWriter, r *http.Request) *pods.Pod {
	pod := s.Pods.Lookup(r.Context(), r.PathValue("namespace"), r.PathValue("pod"))
	if pod == nil {
		http.Error(w, fmt.Sprintf("pod %q does not exist on this node", r.PathValue("pod")), http.StatusNotFound)
	}
	return pod
}
