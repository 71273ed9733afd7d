package openapi

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"k8s.io/apiserver/pkg/server/mux"
	"k8s.io/kube-openapi/pkg/handler"
	"k8s.io/kube-openapi/pkg/handler3"
)

const (
	v2Path = "/openapi/v2"
	v3Root = "/openapi/v3"
)

// A format is an encoding of documents.
type format struct {
	contentType string
	fromJSON    func([]byte) ([]byte, error)
}

var (
	plainJSON  = format{"application/json", func(data []byte) ([]byte, error) { return data, nil }}
	v2Protobuf = format{"application/com.github.proto-openapi.spec.v2.v1.0+protobuf", handler.ToProtoBinary}
	v3Protobuf = format{"application/com.github.proto-openapi.spec.v3.v1.0+protobuf", handler3.ToV3ProtoBinary}
)

type cacheKey struct{ path, contentType string }

type cached struct {
	tag        string
	compressed []byte
}

type server struct {
	Sources
	// mu also lets only one document be built at a time, which bounds the memory that clients can claim.
	mu    sync.Mutex
	cache map[cacheKey]cached
}

// Install serves the documents under /openapi.
func Install(paths *mux.PathRecorderMux, sources Sources) {
	s := &server{Sources: sources, cache: map[cacheKey]cached{}}
	paths.HandleFunc(v2Path, s.serveV2)
	paths.HandleFunc(v3Root, s.serveIndex)
	paths.HandlePrefix(v3Root+"/", http.HandlerFunc(s.serveV3))
}

func (s *server) tag(identity string) string {
	return fmt.Sprintf("%X", sha256.Sum256([]byte(s.Definitions.Version+identity)))
}

func (s *server) serveIndex(w http.ResponseWriter, _ *http.Request) {
	index := handler3.OpenAPIV3Discovery{Paths: map[string]handler3.OpenAPIV3DiscoveryGroupVersion{}}
	for path, section := range s.sections() {
		index.Paths[path] = handler3.OpenAPIV3DiscoveryGroupVersion{ServerRelativeURL: v3Root + "/" + path + "?hash=" + s.tag(section.identity())}
	}
	w.Header().Set("Content-Type", plainJSON.contentType)
	_ = json.NewEncoder(w).Encode(index) // It fails only if the client has gone.
}

func (s *server) serveV3(w http.ResponseWriter, r *http.Request) {
	path := strings.TrimPrefix(r.URL.Path, v3Root+"/")
	section, ok := s.sections()[path]
	if !ok {
		http.NotFound(w, r)
		return
	}
	s.serve(w, r, v3Protobuf, section.identity(), func(ctx context.Context) ([]byte, error) { return s.buildV3(ctx, path, section) })
}

func (s *server) serveV2(w http.ResponseWriter, r *http.Request) {
	sections := s.sections()
	var identity strings.Builder
	for _, path := range slices.Sorted(maps.Keys(sections)) {
		identity.WriteString(sections[path].identity())
	}
	s.serve(w, r, v2Protobuf, identity.String(), func(ctx context.Context) ([]byte, error) { return s.buildV2(ctx, sections) })
}

func (s *server) serve(w http.ResponseWriter, r *http.Request, protobuf format, identity string, build func(context.Context) ([]byte, error)) {
	format := plainJSON
	if strings.Contains(r.Header.Get("Accept"), "proto-openapi") {
		format = protobuf
	}
	tag := `"` + s.tag(identity+format.contentType) + `"`
	w.Header().Set("Vary", "Accept")
	w.Header().Set("Etag", tag)
	if r.Header.Get("If-None-Match") == tag {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	body, err := s.load(r.Context(), cacheKey{r.URL.Path, format.contentType}, tag, format, build)
	if err != nil {
		w.Header().Del("Etag")
		http.Error(w, "building the document: "+err.Error(), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", format.contentType)
	_, _ = io.Copy(w, body) // It fails only if the client has gone.
}

func (s *server) load(ctx context.Context, key cacheKey, tag string, format format, build func(context.Context) ([]byte, error)) (io.Reader, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cache[key].tag != tag {
		data, err := build(ctx)
		if err == nil {
			data, err = format.fromJSON(data)
		}
		if err != nil {
			return nil, err
		}
		s.forgetRemoved()
		s.cache[key] = cached{tag: tag, compressed: compress(data)}
	}
	return gzip.NewReader(bytes.NewReader(s.cache[key].compressed))
}

// forgetRemoved drops the documents of groups that are no longer served.
func (s *server) forgetRemoved() {
	sections := s.sections()
	maps.DeleteFunc(s.cache, func(key cacheKey, _ cached) bool {
		path, isV3 := strings.CutPrefix(key.path, v3Root+"/")
		_, served := sections[path]
		return isV3 && !served
	})
}

func compress(data []byte) []byte {
	// Writes to a buffer cannot fail.
	var buffer bytes.Buffer
	writer := gzip.NewWriter(&buffer)
	_, _ = writer.Write(data)
	_ = writer.Close()
	return bytes.Clone(buffer.Bytes())
}
