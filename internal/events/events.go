// Package events sets up the recording of Events, for the controllers and the agent alike.
package events

import (
	"context"

	"k8s.io/client-go/tools/record"
)

// remembered is how many Events are kept so that a repeat raises a count. They stay long after their objects have gone.
const remembered = 1024

// NewBroadcaster returns a broadcaster that ends with ctx.
func NewBroadcaster(ctx context.Context) record.EventBroadcaster {
	return record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{LRUCacheSize: remembered}))
}
