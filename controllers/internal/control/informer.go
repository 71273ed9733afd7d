package control

import (
	"context"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

func newInformer(source toolscache.ListerWatcherWithContext, example runtime.Object, indexers toolscache.Indexers, log logr.Logger) toolscache.SharedIndexInformer {
	indexers[byOwner] = ownerKeys
	return loggingInformer{toolscache.NewSharedIndexInformer(&toolscache.ListWatch{
		ListWithContextFunc: source.ListWithContext,
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			w, err := source.WatchWithContext(ctx, options)
			if err != nil {
				return nil, err
			}
			return drainedWatch{w}, nil
		},
	}, example, 0, indexers), log}
}

// loggingInformer keeps an informer off controller-runtime's global logger, which we never set.
type loggingInformer struct {
	toolscache.SharedIndexInformer
	log logr.Logger
}

func (i loggingInformer) RunWithContext(ctx context.Context) {
	i.SharedIndexInformer.RunWithContext(klog.NewContext(ctx, i.log))
}

// A drainedWatch is read to its end once it is stopped. controller-runtime passes a watch of metadata through
// watch.Filter, whose goroutine would otherwise wait for ever to hand on a last event.
type drainedWatch struct{ watch.Interface }

func (w drainedWatch) Stop() {
	w.Interface.Stop()
	go func() {
		for open := true; open; {
			_, open = <-w.ResultChan()
		}
	}()
}
