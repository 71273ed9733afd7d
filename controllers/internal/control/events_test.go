package control

import (
	"fmt"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"

	"wherry.dev/wherry/internal/events"
)

func TestEventsWaitForASlowServerAndRepeatsAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const burst = 5000
		api, answer := fake.NewSimpleClientset(), make(chan struct{}) //nolint:staticcheck // Managed fields take seconds, and do not matter here.
		api.PrependReactor("create", "events", func(clienttesting.Action) (bool, runtime.Object, error) {
			<-answer
			return false, nil, nil
		})
		broadcaster := events.NewBroadcaster(t.Context())
		broadcaster.StartRecordingToSink(startEventQueue(t.Context(), api.CoreV1()))
		recorder, stored := broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{}), api.CoreV1().Events("ns")
		record := func(pod int) {
			recorder.Event(&corev1.ObjectReference{Kind: "Pod", Namespace: "ns", Name: fmt.Sprint("pod-", pod)}, corev1.EventTypeNormal, "Scheduled", "")
			synctest.Wait()
		}
		wantLastCounted := func(want int32) (name string) {
			t.Helper()
			all, err := stored.List(t.Context(), metav1.ListOptions{})
			if err != nil || len(all.Items) != burst {
				t.Fatalf("%d of %d Events were written: %v", len(all.Items), burst, err)
			}
			for _, event := range all.Items {
				if event.InvolvedObject.Name == fmt.Sprint("pod-", burst-1) && event.Count == want {
					return event.Name
				}
			}
			t.Fatalf("the last pod has no Event with a count of %d", want)
			return ""
		}

		for pod := range burst {
			record(pod)
		}
		close(answer)
		record(burst - 1)
		if err := stored.Delete(t.Context(), wantLastCounted(2), metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		record(burst - 1)
		wantLastCounted(3)
	})
}
