package apiserver

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/client-go/rest"

	"wherry.dev/wherry/apiserver/bootstrap"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/store"
	"wherry.dev/wherry/internal/cluster"
)

const (
	// ProbePath says, as a JSON boolean, whether the host of the node in the query is dead to this server.
	ProbePath = "/wherry/v1/probe"

	// termHeader carries a fence. It can only get a write refused, so anybody may send it.
	termHeader = "Wherry-Term"
	termFormat = "%s %d"

	storeCheckTimeout = 2 * time.Second
)

// Fenced returns a copy of a client's configuration whose writes are refused once a term has ended.
func Fenced(config *rest.Config, term store.Fence) *rest.Config {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return fencedTransport{next, term} })
	return config
}

type fencedTransport struct {
	next http.RoundTripper
	term store.Fence
}

func (t fencedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set(termHeader, fmt.Sprintf(termFormat, t.term.Key, t.term.Created))
	return t.next.RoundTrip(r)
}

func obeyFences(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if text := r.Header.Get(termHeader); text != "" {
			// One that cannot be read matches no key.
			term := store.Fence{Key: text, Created: -1}
			_, _ = fmt.Sscanf(text, termFormat, &term.Key, &term.Created)
			r = r.WithContext(store.WithFence(r.Context(), term))
		}
		next.ServeHTTP(w, r)
	})
}

// storeCheck tells nodes and load balancers to leave a server that is cut off from the others.
func (s *Server) storeCheck() healthz.HealthChecker {
	return healthz.NamedCheck("etcd", func(r *http.Request) error {
		ctx, cancel := context.WithTimeout(r.Context(), storeCheckTimeout)
		defer cancel()
		return s.registry.Backend.Check(ctx)
	})
}

func (s *Server) serveProbe(w http.ResponseWriter, r *http.Request) {
	node, err := registry.Get[*corev1.Node](r.Context(), s.registry, "", r.URL.Query().Get("node"))
	if err != nil {
		responsewriters.ErrorNegotiated(err, s.registry.Codecs, schema.GroupVersion{Version: "v1"}, w, r)
		return
	}
	responsewriters.WriteRawJSON(http.StatusOK, cluster.IsDead(r.Context(), node), w)
}

// Settle is bootstrap.Host.Settle. Call it before Run.
func (s *Server) Settle(ctx context.Context, host bootstrap.Host) error {
	return host.Settle(ctx, s.registry)
}

// Publish shows in the API which servers are up. That is the leader's duty, and lasts until Resign.
func (s *Server) Publish(ctx context.Context, servers []cluster.Server) error {
	return errors.Join(s.keeper.Publish(ctx, servers), s.heartbeats.Forget(ctx, servers))
}

// Resign leaves what Publish wrote to the next leader.
func (s *Server) Resign() { s.keeper.Resign() }

// Demote takes the mark of a server off a Node.
func (s *Server) Demote(ctx context.Context, node string) error {
	return registry.Update(ctx, s.registry, "", node, func(node *corev1.Node) { delete(node.Labels, cluster.ServerLabel) })
}
