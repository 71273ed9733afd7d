package pods

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

func TestOnlyNewsOfOneStartingPodAmongSeveralMayWait(t *testing.T) {
	for _, test := range []struct {
		starting int32
		wasReady corev1.ConditionStatus
		want     time.Duration
	}{
		{starting: 1}, {starting: 49, wasReady: corev1.ConditionTrue}, {starting: 11, want: 200 * time.Millisecond}, {starting: 5000, want: time.Second},
	} {
		was := &corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: test.wasReady}}}}
		if got := Patience(was, test.starting); got != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}
