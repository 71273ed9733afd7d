package member

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/connrotation"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/internal/wake"
)

const (
	dialTimeout  = 3 * time.Second
	checkTimeout = 2500 * time.Millisecond
	// headStart lets the present server answer first, so that a node leaves it only if it is in trouble.
	headStart  = 300 * time.Millisecond
	checkPause = 500 * time.Millisecond
	// lostNotice is how long no server may answer before the log says so.
	lostNotice = 30 * time.Second
)

// A dialer sends all of a node's connections to one server, and moves them when that fails. It learns of
// trouble from the requests themselves: a heartbeat is always due within seconds, and has a short deadline.
type dialer struct {
	*connrotation.Dialer
	candidates func() []string
	isReady    func(ctx context.Context, address string) bool

	current atomic.Pointer[string]
	trouble wake.Signal
}

func newDialer(first string, candidates func() []string, isReady func(context.Context, string) bool) *dialer {
	d := &dialer{candidates: candidates, isReady: isReady, trouble: wake.New()}
	d.current.Store(&first)
	d.Dialer = connrotation.NewDialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, network, *d.current.Load())
	})
	return d
}

func (d *dialer) observe(next http.RoundTripper) http.RoundTripper { return observer{next, d.trouble} }

type observer struct {
	next    http.RoundTripper
	trouble wake.Signal
}

func (o observer) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := o.next.RoundTrip(request)
	if (err != nil && !errors.Is(err, context.Canceled)) || (err == nil && response.StatusCode >= http.StatusInternalServerError) {
		o.trouble.Raise()
	}
	return response, err
}

func (d *dialer) run(ctx context.Context) {
	log := klog.FromContext(ctx)
	var lost *time.Timer
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.trouble:
		}
		candidates := d.candidates()
		switch chosen := d.choose(ctx, candidates); {
		case chosen == "" && lost == nil:
			lost = time.AfterFunc(lostNotice, func() {
				log.Error(nil, "No server answers. Pods keep running. If the servers have moved, run wherry join with the new URL", "tried", candidates)
			})
			fallthrough
		case chosen == "":
			d.trouble.Raise()
		case chosen != *d.current.Load() || lost != nil:
			log.V(1).Info("Connecting to a server", "address", chosen)
			d.current.Store(&chosen)
			// client-go takes 45 s to notice that a connection is dead.
			if d.CloseAll(); lost != nil {
				lost.Stop()
				lost = nil
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(wait.Jitter(checkPause, 1)):
		}
	}
}

// choose returns the first server to say that it is ready, or none.
func (d *dialer) choose(ctx context.Context, candidates []string) string {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	ready := make(chan string, len(candidates)+1)
	var checks sync.WaitGroup
	for _, address := range candidates {
		checks.Go(func() {
			if address != *d.current.Load() {
				// The jitter spreads the nodes over the servers that are left.
				time.Sleep(wait.Jitter(headStart, 0.5))
			}
			if d.isReady(ctx, address) {
				ready <- address
				cancel()
			}
		})
	}
	checks.Wait()
	ready <- ""
	return <-ready
}
