package apiserver_test

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
