package pods

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
)

func TestLedgerGrantsOnlyWhatFits(t *testing.T) {
	allocatable := corev1.ResourceList{"cpu": resource.MustParse("2"), "pods": resource.MustParse("2")}
	pod := func(uid types.UID, cpu string) *corev1.Pod {
		p := podOf("containers: [{resources: {requests: {cpu: " + cpu + "}}}]")
		p.UID = uid
		return p
	}
	l := &ledger{held: map[types.UID]holding{}}
	expect := func(what string, got verdict, want string) {
		t.Helper()
		if got.Reason != want {
			t.Errorf("%s: got %+v, want %q", what, got, want)
		}
	}
	l.book(pod("a", "1"))
	expect("too much", l.shortage(pod("b", "1001m"), allocatable), "OutOfcpu")
	expect("the rest", l.shortage(pod("b", "1"), allocatable), "")
	l.book(pod("b", "1"))
	expect("a third pod", l.shortage(pod("c", "0"), allocatable), "OutOfpods")
	expect("growing beyond the node", l.resize(pod("a", "3"), allocatable), corev1.PodReasonInfeasible)
	expect("growing into another's room", l.resize(pod("a", "2"), allocatable), corev1.PodReasonDeferred)
	l.free("b")
	expect("growing once it has gone", l.resize(pod("a", "2"), allocatable), "")
	expect("a pod after that", l.shortage(pod("c", "1m"), allocatable), "OutOfcpu")
}
