package apiserver

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"wherry.dev/wherry/internal/cluster"
)

const (
	nodeLeasePath = "/apis/coordination.k8s.io/v1/namespaces/" + corev1.NamespaceNodeLease + "/leases/"
	maxBeatBytes  = 4 << 10
)

// hearQuickly answers a node's mere renewal of its own Lease, and leaves every other request to next. Such beats are most
// of a large cluster's requests, and store nothing. The caller and the stored Lease are checked as always. What is
// spared, at half the cost, is the queue of priority and fairness, admission, and the metrics of requests.
func (s *Server) hearQuickly(next http.Handler, c *genericapiserver.Config) http.Handler {
	if c.AuditBackend != nil {
		return next
	}
	format := protobuf.NewSerializer(s.registry.Scheme, s.registry.Scheme)
	heard := func(ctx context.Context, name string, body []byte) bool {
		var envelope runtime.Unknown
		var lease coordinationv1.Lease
		ctx, cancel := context.WithTimeout(ctx, cluster.HeartbeatInterval)
		defer cancel()
		_, kind, err := format.Decode(body, nil, &envelope)
		return err == nil && *kind == coordinationv1.SchemeGroupVersion.WithKind("Lease") &&
			lease.Unmarshal(envelope.Raw) == nil && lease.Name == name && s.heartbeats.Renew(ctx, &lease)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if name, isLease := strings.CutPrefix(r.URL.Path, nodeLeasePath); isLease && isPlainUpdate(r) && mayRenew(r, c, name) {
			body, err := readBeat(w, r)
			if err == nil && heard(r.Context(), name, body) {
				w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
				_, _ = w.Write(body)
				return
			}
			r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body), r.Body))
		}
		next.ServeHTTP(w, r)
	})
}

// readBeat sets a deadline of its own, since it comes before the library's.
func readBeat(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	connection := http.NewResponseController(w)
	if err := connection.SetReadDeadline(time.Now().Add(cluster.HeartbeatInterval)); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return body, err
	}
	return body, connection.SetReadDeadline(time.Time{})
}

// isPlainUpdate reports whether a request is as an agent makes it. With a token, authenticating would use up the header.
func isPlainUpdate(r *http.Request) bool {
	for name := range r.Header {
		if strings.HasPrefix(name, "Impersonate-") || name == "Authorization" || name == "Sec-Websocket-Protocol" || name == termHeader {
			return false
		}
	}
	return r.Method == http.MethodPut && r.URL.RawQuery == "" && r.ContentLength > 0 && r.ContentLength <= maxBeatBytes &&
		r.Header.Get("Content-Type") == runtime.ContentTypeProtobuf && strings.HasPrefix(r.Header.Get("Accept"), runtime.ContentTypeProtobuf)
}

func mayRenew(r *http.Request, c *genericapiserver.Config, name string) bool {
	caller, known, err := c.Authentication.Authenticator.AuthenticateRequest(r)
	if err != nil || !known {
		return false
	}
	if node, isNode := cluster.NodeOf(caller.User); !isNode || node != name {
		return false
	}
	decision, _, _ := c.Authorization.Authorizer.Authorize(r.Context(), authorizer.AttributesRecord{ // An error is no permission.
		User: caller.User, Verb: "update", ResourceRequest: true, APIGroup: coordinationv1.GroupName, APIVersion: "v1",
		Resource: "leases", Namespace: corev1.NamespaceNodeLease, Name: name,
	})
	return decision == authorizer.DecisionAllow
}
