package apiserver

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/apiserver/registry"
)

// The bubble fails the test if any way of ending leaves the handler running.
func TestADirectRequestEndsAsOneOverTheNetworkWould(t *testing.T) {
	stream := func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}
	flood := func(w http.ResponseWriter, _ *http.Request) {
		for err := error(nil); err == nil; {
			_, err = w.Write([]byte("more"))
		}
	}
	broken := &httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, ErrorLog: log.New(io.Discard, "", 0), Transport: directTransport{
		serve: func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusOK)
			panic(http.ErrAbortHandler)
		},
	}}
	for name, test := range map[string]struct {
		serve          http.HandlerFunc
		cancel, hangUp bool
		code           int
		fails          bool
	}{
		"no answer": {serve: func(http.ResponseWriter, *http.Request) {}, code: http.StatusOK},
		"the outer user stays out": {code: http.StatusUnauthorized, serve: func(w http.ResponseWriter, r *http.Request) {
			if _, known := request.UserFrom(r.Context()); !known {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}},
		"a panic":            {serve: func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, code: http.StatusInternalServerError, fails: true},
		"a broken proxy":     {serve: broken.ServeHTTP, code: http.StatusOK, fails: true},
		"a cancelled stream": {serve: stream, cancel: true, code: http.StatusOK, fails: true},
		"a closed stream":    {serve: stream, hangUp: true, code: http.StatusOK, fails: true},
		"a cancelled flood":  {serve: flood, cancel: true, code: http.StatusOK, fails: true},
		"a closed flood":     {serve: flood, hangUp: true, code: http.StatusOK, fails: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(request.WithUser(context.Background(), &user.DefaultInfo{Name: "outer"}))
			defer cancel()
			r, requestErr := http.NewRequestWithContext(ctx, http.MethodGet, "https://server/path", nil)
			response, err := directTransport{serve: test.serve}.RoundTrip(r)
			if err := errors.Join(requestErr, err); err != nil {
				t.Fatal(err)
			}
			if test.cancel {
				cancel()
			} else if test.hangUp {
				_ = response.Body.Close()
			}
			synctest.Wait()
			if _, err := io.ReadAll(response.Body); response.StatusCode != test.code || (err != nil) != test.fails {
				t.Errorf("%s: got %d and %v", name, response.StatusCode, err)
			}
		})
	}
}

func TestADirectRequestWaitsForTheServerToBeAssembled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Server{assembled: make(chan struct{})}
		time.AfterFunc(time.Minute, func() {
			s.front = &genericapiserver.GenericAPIServer{Handler: &genericapiserver.APIServerHandler{FullHandlerChain: http.NotFoundHandler()}}
			close(s.assembled)
		})
		transport := s.Direct(&rest.Config{}, nil).WrapTransport(nil)
		response, err := transport.RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, "https://server/path", nil))
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusNotFound {
			t.Errorf("got %d", response.StatusCode)
		}
	})
}

func TestOnlyWatchesThatCrossNoNetworkAreProlonged(t *testing.T) {
	s := &Server{registry: &registry.Registry{Scheme: scheme.Scheme}}
	for target, want := range map[url.URL]string{
		{Path: "/api/v1/pods", RawQuery: "timeoutSeconds=300&watch=true"}:                "timeoutSeconds=2147483647&watch=true",
		{Path: "/apis/apps/v1/deployments", RawQuery: "resourceVersion=7&watch=true"}:    "resourceVersion=7&timeoutSeconds=2147483647&watch=true",
		{Path: "/apis/example.com/v1/others", RawQuery: "timeoutSeconds=300&watch=true"}: "timeoutSeconds=300&watch=true",
		{Path: "/api/v1/pods", RawQuery: "timeoutSeconds=300"}:                           "timeoutSeconds=300",
	} {
		if s.prolongWatch(&target); target.RawQuery != want {
			t.Errorf("%s, want %s", &target, want)
		}
	}
}
