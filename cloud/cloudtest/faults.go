// Package cloudtest is the contract that every provider keeps, and the faults that it is kept under.
package cloudtest

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
)

// Faults stand between a provider and its peer. The zero value lets all calls through.
type Faults struct {
	mu sync.Mutex
	// left counts down to the call whose answer is lost in a crash.
	left    int
	crash   func()
	crashed bool
	// status, if set, is the answer to every call.
	status int
}

func (f *Faults) set(left, status int, crash func()) (crashed bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	crashed = f.crashed
	f.left, f.status, f.crash, f.crashed = left, status, crash, false
	return crashed
}

// Call runs the peer's part of a call, unless that never gets there. It returns the HTTP status that takes the place
// of the answer, or Lost if there is to be none, or else zero.
func (f *Faults) Call(serve func()) (status int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.status != 0 {
		return f.status
	}
	serve()
	if f.left--; f.left == 0 {
		f.status, f.crashed = Lost, true
		f.crash()
	}
	return f.status
}

// Lost is the status of a connection that breaks.
const Lost = -1

// Server serves a peer on loopback, one call at a time.
func (f *Faults) Server(peer http.Handler) *httptest.Server {
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := httptest.NewRecorder()
		switch status := f.Call(func() { peer.ServeHTTP(answer, r) }); status {
		case 0:
			maps.Copy(w.Header(), answer.Header())
			w.WriteHeader(answer.Code)
			_, _ = answer.Body.WriteTo(w)
		case Lost:
			panic(http.ErrAbortHandler)
		default:
			http.Error(w, "<html>from a gateway</html>", status)
		}
	}))
}

// Between runs a change to the peer while no call is under way.
func (f *Faults) Between(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}
