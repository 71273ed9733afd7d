// Package coordination declares Leases, and keeps the heartbeats of nodes out of the store.
package coordination

import (
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/apiserver/check"
	"wherry.dev/wherry/apiserver/registry"
	"wherry.dev/wherry/apiserver/table"
)

// Install declares the group. serverID is the name under which this server says that it hears a node.
func Install(r *registry.Registry, serverID string, clock clock.WithDelayedExecution) *Heartbeats {
	heartbeats := newHeartbeats(serverID, clock)
	registry.Add(r.AddVersion(coordinationv1.SchemeGroupVersion, coordinationv1.AddToScheme), registry.Kind[*coordinationv1.Lease]{
		Resource:          "leases",
		CreateOnUpdate:    true,
		ConditionalUpdate: true,
		Validate: func(f check.Field, lease *coordinationv1.Lease) {
			f.At("spec", "leaseDurationSeconds").AtLeast(lease.Spec.LeaseDurationSeconds, 1)
			f.At("spec", "leaseTransitions").AtLeast(lease.Spec.LeaseTransitions, 0)
		},
		Row: func(lease *coordinationv1.Lease) table.Row {
			return table.Row{table.Name(lease), table.Text("Holder", ptr.Deref(lease.Spec.HolderIdentity, "")), table.Age(lease)}
		},
		Serve: func(s *registry.Store[*coordinationv1.Lease]) rest.Storage {
			heartbeats.Interface, s.Storage.Storage = s.Storage.Storage, heartbeats
			return s
		},
	})
	return heartbeats
}
