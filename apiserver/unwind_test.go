package apiserver

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/server/routine"
	"k8s.io/apiserver/pkg/util/flowcontrol"
	"k8s.io/klog/v2"
)

func TestANodesWatchKeepsItsSeatAndTheFiltersOnlyUntilItHasBegun(t *testing.T) {
	const start, life = time.Second, time.Hour
	stream := func(ctx context.Context) {
		time.Sleep(start)
		flowcontrol.WatchInitialized(ctx)
		time.Sleep(life - start)
	}
	asTask := func(run func(context.Context)) func(context.Context) {
		return func(ctx context.Context) { routine.TaskFrom(ctx).Func = func() { run(ctx) } }
	}
	for name, test := range map[string]struct {
		serve func(context.Context)
		// These are the times at which the seat is freed, the filters return, and the request ends.
		want [3]time.Duration
	}{
		"served here":       {asTask(stream), [...]time.Duration{start, start, life}},
		"served by a proxy": {stream, [...]time.Duration{start, life, life}},
		"ended early":       {asTask(func(context.Context) { time.Sleep(start) }), [...]time.Duration{start, start, start}},
		"panicked":          {asTask(func(context.Context) { panic("broken") }), [3]time.Duration{}},
	} {
		synctest.Test(t, func(t *testing.T) {
			e, seat, began := &exchange{writer: httptest.NewRecorder()}, flowcontrol.NewInitializationSignal(), time.Now()
			ctx := flowcontrol.WithInitializationSignal(context.WithValue(klog.NewContext(t.Context(), logr.Discard()), exchangeKey{}, e), seat)
			ctx = request.WithRequestInfo(ctx, &request.RequestInfo{Verb: "watch"})
			ctx = request.WithUser(ctx, &user.DefaultInfo{Name: "system:node:a", Groups: []string{user.NodesGroup}})
			times := make(chan time.Duration, 1)
			go func() {
				seat.Wait()
				times <- time.Since(began)
			}()
			unwindWatches(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { test.serve(r.Context()) })).
				ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
			unwound := time.Since(began)
			e.stream.Wait()
			if got := [...]time.Duration{<-times, unwound, time.Since(began)}; got != test.want || e.broken != (name == "panicked") {
				t.Errorf("%s: got %v, want %v; broken: %t", name, got, test.want, e.broken)
			}
		})
	}
}
