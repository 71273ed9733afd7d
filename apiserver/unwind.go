package apiserver

import (
	"context"
	"fmt"
	"net/http"
	"runtime/debug"
	"sync"

	"k8s.io/apiserver/pkg/endpoints/request"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/routine"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"
	"k8s.io/streaming/pkg/httpstream"

	"wherry.dev/wherry/internal/cluster"
)

// withFilters puts the library's filters before api, and lets them return early from a node's watch. Each of thousands would
// otherwise keep a stack of eighty calls, for every collection to scan. The audit log has to see a watch end, and so rules that out.
//
// The library has a feature gate for this, but with it a watch gives up its seat in priority and fairness before its first events.
func withFilters(api http.Handler, c *genericapiserver.Config) http.Handler {
	if c.AuditBackend != nil {
		return genericapiserver.DefaultBuildHandlerChain(api, c)
	}
	filters := genericapiserver.DefaultBuildHandlerChain(unwindWatches(api), c)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if cluster.AsksToWatch(r.URL) {
			e := &exchange{writer: w}
			defer e.await()
			r = r.WithContext(context.WithValue(r.Context(), exchangeKey{}, e))
		}
		filters.ServeHTTP(w, r)
	})
}

// An exchange is the part of a request that outlasts the filters.
type exchange struct {
	writer http.ResponseWriter
	stream sync.WaitGroup
	broken bool
}

func (e *exchange) await() {
	if e.stream.Wait(); e.broken {
		panic(http.ErrAbortHandler)
	}
}

type exchangeKey struct{}

func unwindWatches(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		e, isAwaited := ctx.Value(exchangeKey{}).(*exchange)
		if !isAwaited || !isNodesWatch(r) {
			api.ServeHTTP(w, r)
			return
		}
		// Given a task, the library leaves the sending of events in it, unless it has answered in some other way.
		task, begun := &routine.Task{}, seatSignal{flowcontrol.NewInitializationSignal(), ctx}
		api.ServeHTTP(e.writer, r.WithContext(flowcontrol.WithInitializationSignal(routine.WithTask(ctx, task), begun)))
		if task.Func == nil {
			return
		}
		e.stream.Go(func() {
			defer begun.Signal()
			defer func() {
				if cause := recover(); cause != nil {
					e.broken = true
					klog.FromContext(ctx).Error(fmt.Errorf("%v", cause), "A watch panicked", "stack", string(debug.Stack()))
				}
			}()
			task.Func()
		})
		begun.Wait()
	})
}

func isNodesWatch(r *http.Request) bool {
	info, _ := request.RequestInfoFrom(r.Context())
	caller, _ := request.UserFrom(r.Context())
	_, isNode := cluster.NodeOf(caller)
	return isNode && info.Verb == "watch" && !httpstream.IsUpgradeRequest(r)
}

// A seatSignal also tells priority and fairness, whose own signal it hides.
type seatSignal struct {
	flowcontrol.InitializationSignal
	seated context.Context
}

func (s seatSignal) Signal() {
	flowcontrol.WatchInitialized(s.seated)
	s.InitializationSignal.Signal()
}
