package control

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
)

func TestAnInformerThatStopsLeavesNoEventWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		events := make(chan watch.Event)
		filtered := watch.Filter(watch.NewProxyWatcher(events), func(e watch.Event) (watch.Event, bool) { return e, true })
		source := &toolscache.ListWatch{WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) { return filtered, nil }}
		go newInformer(source, &metav1.PartialObjectMetadata{}, toolscache.Indexers{}, logr.Discard()).RunWithContext(ctx)
		synctest.Wait()
		stop()
		synctest.Wait()
		events <- watch.Event{Type: watch.Error}
		close(events)
		synctest.Wait()
		if event, open := <-filtered.ResultChan(); open {
			t.Errorf("the filter was still waiting to hand on %v", event)
		}
	})
}
