package apiserver_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	clusterfacts "wherry.dev/wherry/internal/cluster"
)

func TestOnlyChangesOfLivenessAreStored(t *testing.T) {
	t.Parallel()
	leases := clientFor(t, "system:node:beating", "system:nodes").CoordinationV1().Leases(corev1.NamespaceNodeLease)
	lease := ok(leases.Create(t.Context(), &coordinationv1.Lease{ObjectMeta: named("beating")}, create))(t)
	renew := func() {
		lease.Spec.RenewTime = new(metav1.NewMicroTime(time.Now().Truncate(time.Microsecond)))
		lease = ok(leases.Update(t.Context(), lease, update))(t)
	}
	created := lease.ResourceVersion
	changes := ok(admin.CoordinationV1().Leases(corev1.NamespaceNodeLease).Watch(t.Context(), metav1.ListOptions{ResourceVersion: created, FieldSelector: "metadata.name=beating"}))(t)
	defer changes.Stop()
	for range 3 {
		renew()
	}
	last := lease.Spec.RenewTime
	if read := ok(leases.Get(t.Context(), "beating", get))(t); read.ResourceVersion != created || last == nil || !read.Spec.RenewTime.Equal(last) {
		t.Fatalf("after renewals at version %s, the last at %v, the Lease is %v", created, last, read)
	}

	lease = (<-changes.ResultChan()).Object.(*coordinationv1.Lease)
	if silence := time.Since(last.Time); len(clusterfacts.HeardBy(lease)) != 0 || !lease.Spec.RenewTime.Equal(last) || silence < clusterfacts.HeartbeatTimeout {
		t.Fatalf("after %v the first stored change is %v", silence, lease)
	}
	renew()
	if back := (<-changes.ResultChan()).Object.(*coordinationv1.Lease); len(clusterfacts.HeardBy(back)) != 1 {
		t.Errorf("the node's return is stored as %v", back)
	}
}

func TestOnlyAMereRenewalByTheNodeItselfSkipsTheQueue(t *testing.T) {
	t.Parallel()
	const name = "hasty"
	own := clientFor(t, "system:node:"+name, "system:nodes")
	lease := ok(own.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create(t.Context(), &coordinationv1.Lease{ObjectMeta: named(name)}, create))(t)
	unchanged := func(*coordinationv1.Lease) {}
	for _, test := range []struct {
		what, as string
		client   *kubernetes.Clientset
		change   func(*coordinationv1.Lease)
		queued   bool
		code     int
	}{
		{"a renewal", "", own, unchanged, false, http.StatusOK},
		{"another node's", "", clientFor(t, "system:node:other", "system:nodes"), unchanged, true, http.StatusForbidden},
		{"one from outside the group of nodes", "", clientFor(t, "system:node:"+name), unchanged, true, http.StatusForbidden},
		{"one in another's name", "alice", own, unchanged, false, http.StatusForbidden},
		{"one of an old version", "", own, func(l *coordinationv1.Lease) { l.ResourceVersion = "1" }, true, http.StatusConflict},
		{"an invalid one", "", own, func(l *coordinationv1.Lease) { l.Spec.LeaseDurationSeconds = new(int32(-1)) }, true, http.StatusUnprocessableEntity},
		{"one with a label", "", own, func(l *coordinationv1.Lease) { l.Labels = map[string]string{"a": "b"} }, true, http.StatusOK},
	} {
		sent := lease.DeepCopy()
		sent.Spec.RenewTime = new(metav1.NowMicro())
		test.change(sent)
		client := test.client.CoordinationV1().RESTClient().(*rest.RESTClient)
		var body bytes.Buffer
		must(t, scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), coordinationv1.SchemeGroupVersion).Encode(sent, &body))
		url := client.Put().Namespace(corev1.NamespaceNodeLease).Resource("leases").Name(name).URL().String()
		request := ok(http.NewRequestWithContext(t.Context(), http.MethodPut, url, &body))(t)
		request.Header = http.Header{"Content-Type": {runtime.ContentTypeProtobuf}, "Accept": {runtime.ContentTypeProtobuf}}
		if test.as != "" {
			request.Header.Set("Impersonate-User", test.as)
		}
		response, err := client.Client.Do(request)
		must(t, err)
		must(t, response.Body.Close())
		if queued := response.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) != ""; queued != test.queued || response.StatusCode != test.code {
			t.Errorf("%s got %s, and was queued: %v", test.what, response.Status, queued)
		}
	}
}

func TestARenewalWhoseBodyNeverComesIsGivenUp(t *testing.T) {
	t.Parallel()
	client := clientFor(t, "system:node:stalled", "system:nodes").CoordinationV1().RESTClient().(*rest.RESTClient)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	body, withheld := io.Pipe()
	context.AfterFunc(ctx, func() { _ = withheld.Close() })
	url := client.Put().Namespace(corev1.NamespaceNodeLease).Resource("leases").Name("stalled").URL().String()
	request := ok(http.NewRequestWithContext(ctx, http.MethodPut, url, body))(t)
	request.ContentLength = 100
	request.Header = http.Header{"Content-Type": {runtime.ContentTypeProtobuf}, "Accept": {runtime.ContentTypeProtobuf}}
	response, err := client.Client.Do(request)
	must(t, err)
	must(t, response.Body.Close())
	if response.StatusCode < http.StatusBadRequest {
		t.Errorf("got %s", response.Status)
	}
}
