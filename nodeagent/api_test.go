package nodeagent

import (
	"context"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/nodeagent/node"
	"wherry.dev/wherry/wherrytest"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestTheAgentsRenewalsSkipTheServersQueue(t *testing.T) {
	server, err := wherrytest.New(t.Context(), wherrytest.WithoutControllers())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = server.Stop() }()
	self := &corev1.Node{Name: "node", UID: "uid"}
	config, err := server.ConfigFor(cluster.NodeUserPrefix+self.Name, user.NodesGroup)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	// The second renewal is made from the answer to the first.
	unqueued := 0
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			response, err := next.RoundTrip(r)
			if err == nil && response.StatusCode == http.StatusOK && response.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == "" {
				if unqueued++; unqueued == 2 {
					cancel()
				}
			} else {
				unqueued = 0
			}
			return response, err
		})
	})
	api, err := newAPI(config, self.Name)
	if err != nil {
		t.Fatal(err)
	}
	(&node.Heartbeat{Client: api.leases, Node: func() *corev1.Node { return self }}).Run(ctx)
	if unqueued < 2 {
		t.Error("no two renewals in a row skipped the queue")
	}
}
