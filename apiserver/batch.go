package apiserver

import (
	"bufio"
	"net/http"
	"sync"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"
	"k8s.io/apiserver/pkg/server/routine"
	"k8s.io/streaming/pkg/httpstream"
)

// batchBytes fill one TLS record, with the header of their HTTP/2 frame. Each record takes a system call.
const batchBytes = 16<<10 - 9

// batchBuffers are lent for one list, or to a watch for one batch of events at a time.
var batchBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, batchBytes) }}

// streamCheaply gathers the items of lists and watches, where HTTP/2 would make a frame and a system call of every 4 KiB.
// Watches go uncompressed: many nodes keep thousands, and the library would compress each one's start on its own.
func streamCheaply(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		info, _ := request.RequestInfoFrom(r.Context())
		if info.Verb == "watch" {
			r.Header.Del("Accept-Encoding")
		}
		if (info.Verb == "watch" || info.Verb == "list") && !httpstream.IsUpgradeRequest(r) {
			batched := &batchWriter{ResponseWriter: w}
			defer func() {
				if !routine.AppendTask(r.Context(), &routine.Task{Func: batched.drain}) {
					batched.drain()
				}
			}()
			w = responsewriter.WrapForHTTP1Or2(batched)
		}
		next.ServeHTTP(w, r)
	})
}

type batchWriter struct {
	http.ResponseWriter
	buffer *bufio.Writer
}

func (w *batchWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *batchWriter) Write(data []byte) (int, error) {
	if w.buffer == nil {
		w.buffer = batchBuffers.Get().(*bufio.Writer)
		w.buffer.Reset(w.ResponseWriter)
	}
	return w.buffer.Write(data)
}

// Flush reports no error. A connection that fails ends the request's context.
func (w *batchWriter) Flush() {
	w.drain()
	_ = http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *batchWriter) drain() {
	if w.buffer != nil {
		_ = w.buffer.Flush()
		w.buffer.Reset(nil)
		batchBuffers.Put(w.buffer)
		w.buffer = nil
	}
}
