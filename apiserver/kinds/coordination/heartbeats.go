package coordination

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
	"k8s.io/utils/ptr"

	"wherry.dev/wherry/internal/cluster"
)

const nodeLeases = "/coordination.k8s.io/leases/" + corev1.NamespaceNodeLease + "/"

// Heartbeats is the storage of Leases. It implements what cluster.HeardByAnnotation describes: a node's
// renewals stay in memory, and only the moments when this server begins or ceases to hear it are stored.
type Heartbeats struct {
	storage.Interface
	serverID string
	clock    clock.WithDelayedExecution

	mu    sync.Mutex
	heard map[string]*heartbeat
	// silent carries the names of the nodes whose time has run out.
	silent chan string
	done   chan struct{}
}

type heartbeat struct {
	lease   types.UID
	renewed *metav1.MicroTime
	// expires is by this server's clock, since the node's may be wrong.
	expires time.Time
	timer   clock.Timer
}

func newHeartbeats(serverID string, clock clock.WithDelayedExecution) *Heartbeats {
	return &Heartbeats{serverID: serverID, clock: clock, heard: map[string]*heartbeat{}, silent: make(chan string), done: make(chan struct{})}
}

// Create counts a new Lease as its node's first heartbeat.
func (h *Heartbeats) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	if !strings.HasPrefix(key, nodeLeases) {
		return h.Interface.Create(ctx, key, obj, out, ttl)
	}
	lease := obj.(*coordinationv1.Lease)
	setHeardBy(lease, []string{h.serverID})
	if err := h.Interface.Create(ctx, key, lease, out, ttl); err != nil {
		return err
	}
	h.hear(lease)
	return nil
}

// Get shows the latest renewal.
func (h *Heartbeats) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	defer h.showRenewals(out)
	return h.Interface.Get(ctx, key, opts, out)
}

// GetList shows the latest renewals.
func (h *Heartbeats) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	defer h.showRenewals(out)
	return h.Interface.GetList(ctx, key, opts, out)
}

// GuaranteedUpdate turns a mere renewal into a write of what is already stored, which the store skips.
func (h *Heartbeats) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, update storage.UpdateFunc, suggestion runtime.Object) error {
	if !strings.HasPrefix(key, nodeLeases) {
		return h.Interface.GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, update, suggestion)
	}
	defer h.showRenewals(out)
	return h.Interface.GuaranteedUpdate(ctx, key, out, ignoreNotFound, preconditions, func(current runtime.Object, meta storage.ResponseMeta) (runtime.Object, *uint64, error) {
		stored := current.(*coordinationv1.Lease)
		shown := stored.DeepCopy()
		h.showRenewals(shown)
		lastRenewed := shown.Spec.RenewTime
		updated, ttl, err := update(shown, meta)
		if err != nil {
			return nil, nil, err
		}
		lease := updated.(*coordinationv1.Lease)
		servers := cluster.HeardBy(stored)
		// An edit of something else, such as a label, is no sign of life.
		if !lease.Spec.RenewTime.Equal(lastRenewed) {
			h.hear(lease)
			if !slices.Contains(servers, h.serverID) {
				servers = append(servers, h.serverID)
			}
		}
		setHeardBy(lease, servers)
		if onlyRenewed(lease, stored) {
			return stored, ttl, nil
		}
		return lease, ttl, nil
	}, suggestion)
}

// Renew hears a node if its Lease is the stored one but for the time, and this server is known to hear it. Otherwise it does
// nothing. Reading the store also shows that this server is not cut off, for which a node would have to leave it.
func (h *Heartbeats) Renew(ctx context.Context, lease *coordinationv1.Lease) bool {
	var stored coordinationv1.Lease
	if h.Get(ctx, nodeLeases+lease.Name, storage.GetOptions{}, &stored) != nil || !onlyRenewed(lease, &stored) || !slices.Contains(cluster.HeardBy(lease), h.serverID) {
		return false
	}
	if lease.Spec.RenewTime.Equal(stored.Spec.RenewTime) {
		return false
	}
	h.hear(lease)
	return true
}

func onlyRenewed(lease, stored *coordinationv1.Lease) bool {
	rest := *lease
	rest.TypeMeta, rest.Spec.RenewTime = stored.TypeMeta, stored.Spec.RenewTime
	return equality.Semantic.DeepEqual(&rest, stored)
}

// setHeardBy also drops the record of field managers. Without one, the library does not work it out for each heartbeat.
func setHeardBy(lease *coordinationv1.Lease, servers []string) {
	lease.ManagedFields = nil
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, cluster.HeardByAnnotation, strings.Join(servers, ","))
}

// hear starts a node's time afresh.
func (h *Heartbeats) hear(lease *coordinationv1.Lease) {
	name := lease.Name
	timeout := max(time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0))*time.Second, cluster.HeartbeatTimeout)
	h.mu.Lock()
	defer h.mu.Unlock()
	if previous := h.heard[name]; previous != nil {
		previous.timer.Stop()
	}
	h.heard[name] = &heartbeat{lease: lease.UID, renewed: lease.Spec.RenewTime, expires: h.clock.Now().Add(timeout), timer: h.notifyAfter(timeout, name)}
}

func (h *Heartbeats) notifyAfter(delay time.Duration, name string) clock.Timer {
	return h.clock.AfterFunc(delay, func() {
		select {
		case h.silent <- name:
		case <-h.done:
		}
	})
}

// showRenewals puts the renewals in memory into the Leases that are about to be returned.
func (h *Heartbeats) showRenewals(obj runtime.Object) {
	switch obj := obj.(type) {
	case *coordinationv1.LeaseList:
		for i := range obj.Items {
			h.showRenewals(&obj.Items[i])
		}
	case *coordinationv1.Lease:
		h.mu.Lock()
		defer h.mu.Unlock()
		if beat := h.heard[obj.Name]; beat != nil && beat.lease == obj.UID {
			obj.Spec.RenewTime = beat.renewed
		}
	}
}

// Resume gives the nodes that this server heard before it stopped a full timeout to be heard again.
func (h *Heartbeats) Resume(ctx context.Context) error {
	return h.eachLease(ctx, func(lease *coordinationv1.Lease) error {
		if slices.Contains(cluster.HeardBy(lease), h.serverID) {
			h.hear(lease)
		}
		return nil
	})
}

// Run stores the silence of nodes until ctx ends.
func (h *Heartbeats) Run(ctx context.Context) {
	defer close(h.done)
	for {
		select {
		case <-ctx.Done():
			return
		case name := <-h.silent:
			if err := h.storeSilence(ctx, name); err != nil && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot record that a node is silent", "node", name)
				h.notifyAfter(cluster.HeartbeatInterval, name)
			}
		}
	}
}

func (h *Heartbeats) storeSilence(ctx context.Context, name string) error {
	h.mu.Lock()
	beat := h.heard[name]
	h.mu.Unlock()
	if beat == nil || h.clock.Now().Before(beat.expires) {
		return nil
	}
	// A heartbeat that races with this write finds this server off the list next time, and puts it back.
	if err := h.rewrite(ctx, name, beat.lease, func(lease *coordinationv1.Lease) {
		setHeardBy(lease, slices.DeleteFunc(cluster.HeardBy(lease), func(server string) bool { return server == h.serverID }))
		lease.Spec.RenewTime = beat.renewed
	}); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.heard[name] == beat {
		delete(h.heard, name)
	}
	return nil
}

// Forget takes the servers that are not up off every node's list, since they cannot do so themselves.
func (h *Heartbeats) Forget(ctx context.Context, servers []cluster.Server) error {
	isDown := func(id string) bool {
		return !slices.ContainsFunc(servers, func(s cluster.Server) bool { return s.ID == id && s.Up })
	}
	return h.eachLease(ctx, func(lease *coordinationv1.Lease) error {
		if !slices.ContainsFunc(cluster.HeardBy(lease), isDown) {
			return nil
		}
		return h.rewrite(ctx, lease.Name, lease.UID, func(lease *coordinationv1.Lease) {
			setHeardBy(lease, slices.DeleteFunc(cluster.HeardBy(lease), isDown))
		})
	})
}

func (h *Heartbeats) eachLease(ctx context.Context, visit func(*coordinationv1.Lease) error) error {
	var leases coordinationv1.LeaseList
	if err := h.GetList(ctx, nodeLeases, storage.ListOptions{Recursive: true, Predicate: storage.Everything}, &leases); err != nil {
		return fmt.Errorf("listing the Leases of nodes: %w", err)
	}
	for i := range leases.Items {
		if err := visit(&leases.Items[i]); err != nil {
			return err
		}
	}
	return nil
}

// rewrite changes a stored Lease, if it still exists, without taking that for a heartbeat.
func (h *Heartbeats) rewrite(ctx context.Context, name string, uid types.UID, change func(*coordinationv1.Lease)) error {
	err := h.Interface.GuaranteedUpdate(ctx, nodeLeases+name, &coordinationv1.Lease{}, false, &storage.Preconditions{UID: &uid},
		storage.SimpleUpdate(func(obj runtime.Object) (runtime.Object, error) {
			change(obj.(*coordinationv1.Lease))
			return obj, nil
		}), nil)
	if storage.IsNotFound(err) || storage.IsInvalidObj(err) {
		return nil
	}
	return err
}
