package apiserver

import (
	"net/http"

	"k8s.io/apiserver/pkg/endpoints/request"
)

// plainWatches keeps watches from being compressed. The library compresses what each client is sent of a
// streaming list on its own, which with many nodes is a third of the server's work.
func plainWatches(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if info, _ := request.RequestInfoFrom(r.Context()); info.Verb == "watch" {
			r.Header.Del("Accept-Encoding")
		}
		next.ServeHTTP(w, r)
	})
}
