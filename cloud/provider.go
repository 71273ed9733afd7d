// Package cloud is what the machine controllers need of a provider. Each provider, and each controller, is a
// package below it.
package cloud

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"wherry.dev/wherry/apis/v1alpha1"
)

var (
	// ErrGone is a provider's word that an instance does not exist and never will again. It deletes Nodes, so
	// every doubt must be another error.
	ErrGone = errors.New("the provider says that the machine is gone")
	// ErrFailed says that an instance exists, and that the provider has given up on starting it.
	ErrFailed = errors.New("making it failed")
	// ErrPending says that a call has done what it can for now, and is to be repeated.
	ErrPending = errors.New("waiting")
)

// Pending returns an ErrPending that says what for.
func Pending(what string) error { return fmt.Errorf("%w for %s", ErrPending, what) }

// A Provider knows instances. One that is stopped exists.
type Provider interface {
	Get(ctx context.Context, providerID string) (Instance, error)
	// List returns all instances that could be nodes, or an error.
	List(ctx context.Context) ([]Instance, error)
}

// A Maker also makes them. Both calls work from what exists, and can be repeated after a crash at any point.
type Maker interface {
	Provider
	// Ensure makes a machine and all that belongs to it. With ErrPending it returns what it knows so far.
	Ensure(ctx context.Context, m Machine) (Instance, error)
	// Delete removes all that Ensure may have made.
	Delete(ctx context.Context, m Machine) error
}

// Providers are those of a cloud config, by the scheme of their ids.
type Providers map[string]Provider

// Of returns the provider of an id, or nil.
func (p Providers) Of(providerID string) Provider {
	scheme, _, _ := strings.Cut(providerID, "://")
	return p[scheme]
}

// MakerOf returns the provider that a spec names.
func (p Providers) MakerOf(spec v1alpha1.MachineSpec) (Maker, error) {
	var name string
	switch {
	case spec.Libvirt != nil:
		name = "libvirt"
	case spec.AWS != nil:
		name = "aws"
	case spec.Azure != nil:
		name = "azure"
	case spec.GCE != nil:
		name = "gce"
	case spec.OVirt != nil:
		name = "ovirt"
	}
	if maker, ok := p[name].(Maker); ok {
		return maker, nil
	}
	return nil, fmt.Errorf("the cloud config has no section [%s]", name)
}

// A Machine is an order for an instance.
type Machine struct {
	Name string
	UID  types.UID
	Spec v1alpha1.MachineSpec
	// UserData is the same at each call. dataDisk holds the paths, of which one will appear, of a disk for the data folder.
	UserData func(dataDisk ...string) ([]byte, error)
}

// ResourceName is what the machine's resources are called. A later Machine of the same name gets another.
func (m Machine) ResourceName() string { return m.Name + "-" + string(m.UID)[:8] }

// An Instance is a machine as its provider sees it.
type Instance struct {
	ProviderID string
	// SystemUUID is what its firmware reports, where the provider knows that.
	SystemUUID string
	// ExternalID is a name that outlasts ProviderID, where there is one.
	ExternalID   string
	Region, Zone string
	Addresses    []corev1.NodeAddress
	// Tunnel says that its network drops packets from the addresses of pods.
	Tunnel bool
}

// AddAddress adds text if it is an IPv4 address, and not one that a link makes up for itself.
func (i *Instance) AddAddress(kind corev1.NodeAddressType, text string) {
	if addr, _ := netip.ParseAddr(text); addr.Is4() && !addr.IsLinkLocalUnicast() {
		i.Addresses = append(i.Addresses, corev1.NodeAddress{Type: kind, Address: text})
	}
}

// Absences is for a provider whose lists can lack an instance for a while. A restart only makes it wait longer.
type Absences struct {
	// Grace is how long an instance must be missing before it is gone.
	Grace time.Duration

	mu    sync.Mutex
	since map[string]time.Time
}

// Missing notes that a whole answer lacked an instance, and returns ErrGone once all have for long enough.
func (a *Absences) Missing(id string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.since == nil {
		a.since = map[string]time.Time{}
	}
	if a.since[id].IsZero() {
		a.since[id] = time.Now()
	}
	if time.Since(a.since[id]) < a.Grace {
		return fmt.Errorf("%s is not listed, which means that it is gone only if it lasts for %s", id, a.Grace)
	}
	return ErrGone
}

// Reset starts the count again, after an answer that had the instance or after no answer at all.
func (a *Absences) Reset(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.since, id)
}
