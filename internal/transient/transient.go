// Package transient lets go of caches that are not in use. Go never moves an object, so a cache that was filled
// during busy hours holds on to several times its size: each entry keeps a page from going back to the kernel.
package transient

import (
	"sync"
	"time"
)

// Func returns a function that builds a value, and hands out the same one until it has not been called for a lull.
func Func[T any](lull time.Duration, build func() *T) func() *T {
	var (
		mu    sync.Mutex
		value *T
		used  time.Time
	)
	expiry := time.AfterFunc(lull, func() {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(used) >= lull { // A call may have come since the timer fired.
			value = nil
		}
	})
	return func() *T {
		mu.Lock()
		defer mu.Unlock()
		if value == nil {
			value = build()
		}
		used = time.Now()
		expiry.Reset(lull)
		return value
	}
}
