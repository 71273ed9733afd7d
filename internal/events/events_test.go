package events

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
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
	clienttesting "k8s.io/client-go/testing"

	"wherry.dev/wherry/internal/cluster"
)

type fixture struct {
	*testing.T
	api   *fake.Clientset
	queue *Queue
}

// newFixture has a server that fails to create an Event if refuse does.
func newFixture(t *testing.T, refuse func() error) fixture {
	api := fake.NewSimpleClientset()
	api.PrependReactor("create", "events", func(clienttesting.Action) (bool, runtime.Object, error) {
		err := refuse()
		return err != nil, nil, err
	})
	return fixture{t, api, NewQueue(t.Context(), api.CoreV1())}
}

func (f fixture) record(pod int) {
	f.queue.Recorder(corev1.EventSource{}).Event(&corev1.ObjectReference{Kind: "Pod", Namespace: "ns", Name: fmt.Sprint(pod)}, corev1.EventTypeNormal, "Scheduled", "")
	synctest.Wait()
}

// want checks the number of all stored Events, and the counts of one pod's. It returns the name of that pod's last.
func (f fixture) want(total, pod int, counts ...int32) (name string) {
	f.Helper()
	all, err := f.api.CoreV1().Events("ns").List(f.Context(), metav1.ListOptions{})
	if err != nil || len(all.Items) != total {
		f.Fatalf("%d of %d Events were written: %v", len(all.Items), total, err)
	}
	var got []int32
	for _, event := range all.Items {
		if event.InvolvedObject.Name == fmt.Sprint(pod) {
			got, name = append(got, event.Count), event.Name
		}
	}
	if slices.Sort(got); !slices.Equal(got, counts) {
		f.Fatalf("pod %d has Events with the counts %d, want %d", pod, got, counts)
	}
	return name
}

func TestEventsWaitForASlowServerAndRepeatsAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const burst, last = 5000, 4999
		answer := make(chan error)
		f := newFixture(t, func() error { return <-answer })
		go f.queue.Run(t.Context())
		for pod := range burst {
			f.record(pod)
		}
		close(answer)
		f.record(last)
		if err := f.api.CoreV1().Events("ns").Delete(t.Context(), f.want(burst, last, 2), metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		f.record(last)
		f.want(burst, last, 3)
	})
}

func TestACrashLoopIsOneEventAndALullBeginsAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, func() error { return nil })
		go f.queue.Run(t.Context())
		for range 4 {
			time.Sleep(5*time.Minute + 30*time.Second)
			f.record(0)
		}
		time.Sleep(lull + time.Second)
		f.record(0)
		f.want(2, 0, 1, 4)
	})
}

func TestEventsOutlastAServerThatIsAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back := time.Now().Add(time.Minute)
		f := newFixture(t, func() error {
			if time.Now().Before(back) {
				return syscall.ECONNREFUSED
			}
			return nil
		})
		go f.queue.Run(t.Context())
		for pod := range 3 {
			f.record(pod)
		}
		time.Sleep(2 * time.Minute)
		f.want(3, 0, 1)
	})
}

func TestABacklogOfEventsThatCannotBeWrittenIsQuickAndQuiet(t *testing.T) {
	forbidden := func(cause metav1.CauseType) error {
		err := apierrors.NewForbidden(corev1.Resource("events"), "", errors.New("no"))
		err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: cause}}
		return err
	}
	for name, test := range map[string]struct {
		err          error
		calls, lines int
	}{
		"the namespace is gone":   {apierrors.NewNotFound(corev1.Resource("namespaces"), "ns"), 1, 0},
		"the term has ended":      {forbidden(cluster.TermEndedCause), 100, 0},
		"the namespace is ending": {forbidden(corev1.NamespaceTerminatingCause), 100, 0},
		"a policy refuses them":   {forbidden(metav1.CauseTypeForbidden), 100, 1},
		"the store is failing":    {apierrors.NewInternalError(errors.New("full")), 100, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			f, lines := newFixture(t, func() error { return test.err }), 0
			for pod := range 100 {
				f.record(pod)
			}
			time.Sleep(time.Second)
			go f.queue.Run(logr.NewContext(t.Context(), funcr.New(func(string, string) { lines++ }, funcr.Options{})))
			synctest.Wait()
			if calls := len(f.api.Actions()); calls != test.calls || lines != test.lines {
				t.Errorf("%s: %d calls and %d lines in the log, want %d and %d", name, calls, lines, test.calls, test.lines)
			}
		})
	}
}
