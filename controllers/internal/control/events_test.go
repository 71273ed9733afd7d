package control

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
		api, answer := fake.NewSimpleClientset(), make(chan struct{})
		api.PrependReactor("create", "events", func(clienttesting.Action) (bool, runtime.Object, error) {
			<-answer
			return false, nil, nil
		})
		broadcaster, queue := events.NewBroadcaster(t.Context()), newEventQueue(api.CoreV1())
		broadcaster.StartRecordingToSink(queue)
		go queue.run(t.Context())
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

func TestABacklogOfEventsThatCannotBeWrittenIsQuickAndQuiet(t *testing.T) {
	for name, test := range map[string]struct {
		err          error
		calls, lines int
	}{
		"the namespace is gone": {apierrors.NewNotFound(corev1.Resource("namespaces"), "ns"), 1, 0},
		"the term has ended":    {apierrors.NewForbidden(corev1.Resource("events"), "", errors.New("fenced")), 100, 0},
		"the store is failing":  {apierrors.NewInternalError(errors.New("full")), 100, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			api, lines := fake.NewSimpleClientset(), 0
			api.PrependReactor("create", "events", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, test.err })
			queue := newEventQueue(api.CoreV1())
			for range 100 {
				_, _ = queue.Create(&corev1.Event{ObjectMeta: metav1.ObjectMeta{Namespace: "ns"}, LastTimestamp: metav1.Now()})
			}
			time.Sleep(time.Second)
			go queue.run(logr.NewContext(t.Context(), funcr.New(func(string, string) { lines++ }, funcr.Options{})))
			synctest.Wait()
			if calls := len(api.Actions()); calls != test.calls || lines != test.lines {
				t.Errorf("%s: %d calls and %d lines in the log, want %d and %d", name, calls, lines, test.calls, test.lines)
			}
		})
	}
}
