package cloud

import (
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// Timing paces the controllers.
type Timing struct {
	// Poll is the pause while something is under way, and Watch the one between questions about a silent machine.
	Poll, Watch time.Duration
	// Join is how long a machine's token lasts once the machine exists.
	Join time.Duration
	// Settle is how long a request whose answer was lost may take to show its effect.
	Settle time.Duration
}

// DefaultTiming suits all providers. EC2 is the slowest to settle.
var DefaultTiming = Timing{Poll: 3 * time.Second, Watch: 30 * time.Second, Join: 30 * time.Minute, Settle: 5 * time.Minute}

// Options are those of a controller that calls providers, which throttle and can hang.
func (t Timing) Options() controller.Options {
	return controller.Options{
		MaxConcurrentReconciles: 4, ReconciliationTimeout: 5 * time.Minute,
		RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](t.Poll/4, 2*t.Watch),
	}
}
