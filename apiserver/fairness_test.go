package apiserver_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"regexp"
	"sync"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	clusterfacts "wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/wherrytest"
)

// The flood's requests hang in a webhook, so that they hold all the capacity that they are given.
func TestAFloodIsQueuedWhileNodesAndControllersGetThrough(t *testing.T) {
	c := ok(wherrytest.New(t.Context()))(t)
	defer func() { must(t, c.Stop()) }()
	flooder := kubernetes.NewForConfigOrDie(c.Config)
	node := kubernetes.NewForConfigOrDie(ok(c.ConfigFor("system:node:a", "system:nodes"))(t))
	root := ok(c.ConfigFor("root", "system:masters"))(t)

	ctx, stop := context.WithCancel(t.Context())
	hook := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-ctx.Done() }))
	var flood sync.WaitGroup
	defer hook.Close()
	defer flood.Wait()
	defer stop()
	send(t, root, http.MethodPost, admissionAPI+"validatingwebhookconfigurations", webhookFor("default", hook, "")).want(t, http.StatusCreated)
	// This is more than the server serves at once for everybody together.
	for range 700 {
		flood.Go(func() {
			for ctx.Err() == nil {
				_, _ = flooder.CoreV1().ConfigMaps("default").Create(ctx, &corev1.ConfigMap{ObjectMeta: named("a")}, create)
			}
		})
	}
	queued := regexp.MustCompile(`apiserver_flowcontrol_current_inqueue_requests\{flow_schema="global-default".*} [1-9]\d\d`)
	eventually(t, "the flood has to wait", func() bool { return queued.MatchString(send(t, root, http.MethodGet, "/metrics", "").body) })

	beat, cancel := context.WithTimeout(ctx, clusterfacts.HeartbeatTimeout)
	defer cancel()
	ok(node.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create(beat, &coordinationv1.Lease{ObjectMeta: named("a")}, create))(t)
	send(t, root, http.MethodPost, "/api/v1/namespaces", "metadata: {name: during}").want(t, http.StatusCreated)
	eventually(t, "a controller has acted", func() bool {
		return send(t, root, http.MethodGet, "/api/v1/namespaces/during/serviceaccounts/default", "").code == http.StatusOK
	})
}
