package apiserver

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"wherry.dev/wherry/apiserver/authn"
	"wherry.dev/wherry/internal/cluster"
)

// Direct returns a copy of a client's configuration for a part of this process. Its requests pass through all the
// server's handlers, but are spared TLS and HTTP/2. They are those of caller, or if that is nil, of the configuration's token.
func (s *Server) Direct(config *rest.Config, caller user.Info) *rest.Config {
	config = rest.CopyConfig(config)
	serve := func(w http.ResponseWriter, r *http.Request) {
		// The library starts clients while the server is being assembled. They wait, as they would at its socket.
		select {
		case <-s.assembled:
			s.prolongWatch(r.URL)
			s.front.Handler.ServeHTTP(w, r)
		case <-r.Context().Done():
			panic(http.ErrAbortHandler)
		}
	}
	config.WrapTransport = transport.Wrappers(func(http.RoundTripper) http.RoundTripper { return directTransport{serve, caller} }, config.WrapTransport)
	return config
}

// prolongWatch lets a watch of a built-in kind last as long as its client. Informers end theirs within ten minutes in case
// the connection has died, and here is none. Each new one would leave its parts among the garbage of that moment, and so keep pages in use.
func (s *Server) prolongWatch(u *url.URL) {
	if !cluster.AsksToWatch(u) {
		return
	}
	if group, _, _ := strings.Cut(strings.TrimPrefix(u.Path, "/apis/"), "/"); s.registry.Scheme.IsGroupRegistered(group) {
		query := u.Query()
		query.Set("timeoutSeconds", strconv.Itoa(math.MaxInt32))
		u.RawQuery = query.Encode()
	}
}

type directTransport struct {
	serve  http.HandlerFunc
	caller user.Info
}

func (t directTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	// The client's context may be that of another request, whose user and audit record must not come along.
	// A proxy reports an answer that broke off only where it finds a server to recover from its panic.
	ctx := context.WithValue(context.Background(), http.ServerContextKey, &http.Server{})
	ctx, cancel := context.WithCancel(authn.WithCaller(ctx, t.caller))
	inner := r.Clone(ctx)
	inner.URL.Scheme, inner.URL.Host, inner.RequestURI, inner.RemoteAddr = "", "", r.URL.RequestURI(), "127.0.0.1:0"
	if inner.Body == nil {
		inner.Body = http.NoBody
	}
	reader, writer := io.Pipe()
	w := &directWriter{header: http.Header{}, body: writer, begun: make(chan struct{})}
	forget := context.AfterFunc(r.Context(), func() {
		writer.CloseWithError(r.Context().Err())
		cancel()
	})
	go func() {
		defer cancel()
		defer forget()
		defer inner.Body.Close()
		defer func() {
			if cause := recover(); cause != nil {
				writer.CloseWithError(fmt.Errorf("the server gave up on the request: %v", cause))
				w.WriteHeader(http.StatusInternalServerError)
			}
			w.WriteHeader(http.StatusOK)
			_ = writer.Close() // It keeps an earlier error.
		}()
		t.serve(w, inner)
	}()
	select {
	case <-w.begun:
		return &http.Response{StatusCode: w.code, Header: w.sent, Body: directBody{reader, cancel}, ContentLength: -1, Request: r}, nil
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
}

// A directBody ends its request when it is closed, as a client that hangs up does.
type directBody struct {
	*io.PipeReader
	hangUp context.CancelFunc
}

func (b directBody) Close() error {
	b.hangUp()
	return b.PipeReader.Close()
}

type directWriter struct {
	header http.Header
	body   *io.PipeWriter

	once sync.Once
	// begun is closed once code and sent are set.
	begun chan struct{}
	code  int
	sent  http.Header
}

func (w *directWriter) Header() http.Header { return w.header }

func (w *directWriter) WriteHeader(code int) {
	w.once.Do(func() {
		w.code, w.sent = code, w.header.Clone()
		close(w.begun)
	})
}

func (w *directWriter) Write(data []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	return w.body.Write(data)
}

func (w *directWriter) Flush() { w.WriteHeader(http.StatusOK) }

// CloseNotify is never used, but the library flushes only a writer that has it.
func (w *directWriter) CloseNotify() <-chan bool { return nil }
