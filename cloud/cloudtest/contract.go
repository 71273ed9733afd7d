package cloudtest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
)

// A Peer is a provider with what it talks to.
type Peer struct {
	Faults *Faults
	// New returns the provider as a process would have it that has just started.
	New func() cloud.Provider
	// Stop and Remove do to an instance what its owner might.
	Stop, Remove func(providerID string)

	// Add makes an instance, for a provider that is no Maker.
	Add func() (providerID string)

	// Spec is that of a Maker's machines. Resources lists the kinds of all that exists for them.
	Spec      v1alpha1.MachineSpec
	Resources func() []string
}

// UserData is that of the machines from Machine.
const UserData = "#cloud-config\nhostname: test\n"

// Machine returns an order with a new UID.
func Machine(spec v1alpha1.MachineSpec) cloud.Machine {
	return cloud.Machine{Name: "test", UID: uuid.NewUUID(), Spec: spec, UserData: func(dataDisk ...string) ([]byte, error) {
		return fmt.Appendf(nil, "%s# %s", UserData, dataDisk), nil
	}}
}

// Must ends a test at an error.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Repeat does as a controller does: it tries until a call succeeds, or ctx ends.
func Repeat(ctx context.Context, call func(context.Context) error) (err error) {
	for range 40 {
		if err = call(ctx); err == nil || ctx.Err() != nil {
			break
		}
		time.Sleep(5 * time.Millisecond)
	}
	return err
}

// Ensure makes a machine, and asks once more, as a controller does while that boots.
func Ensure(ctx context.Context, maker cloud.Maker, m cloud.Machine) (instance cloud.Instance, err error) {
	for i := 0; i < 2 && err == nil; i++ {
		err = Repeat(ctx, func(ctx context.Context) (err error) {
			instance, err = maker.Ensure(ctx, m)
			return err
		})
	}
	return instance, err
}

// Delete removes a machine, and asks again, as a controller does for one that was never finished.
func Delete(ctx context.Context, maker cloud.Maker, m cloud.Machine) (err error) {
	for i := 0; i < 2 && err == nil; i++ {
		err = Repeat(ctx, func(ctx context.Context) error { return maker.Delete(ctx, m) })
	}
	return err
}

// CrashAt runs work, and crashes it once the peer has served some calls. It returns false if the work took fewer.
func (f *Faults) CrashAt(t *testing.T, calls int, work func(context.Context) error) bool {
	t.Helper()
	ctx, crash := context.WithCancel(t.Context())
	defer crash()
	f.set(calls, 0, crash)
	err := work(ctx)
	crashed := f.set(0, 0, nil)
	if !crashed {
		Must(t, err)
	}
	return crashed
}

// Contract tests a provider.
func Contract(t *testing.T, p Peer) {
	t.Run("only a machine that is gone is called gone", p.lookups)
	if _, makes := p.New().(cloud.Maker); makes {
		t.Run("a crash at any call neither leaks nor doubles", p.crashes)
	}
}

func (p Peer) maker() cloud.Maker { return p.New().(cloud.Maker) }

func (p Peer) lookups(t *testing.T) {
	ctx, provider := t.Context(), p.New()
	var id string
	if maker, makes := provider.(cloud.Maker); makes {
		m := Machine(p.Spec)
		instance, err := Ensure(ctx, maker, m)
		Must(t, err)
		id = instance.ProviderID
		defer func() {
			if Must(t, Delete(ctx, maker, m)); len(p.Resources()) > 0 {
				t.Errorf("of a machine that someone removed, %v stay", p.Resources())
			}
		}()
	} else {
		id = p.Add()
	}
	exists := func(when string) {
		t.Helper()
		instance, err := provider.Get(ctx, id)
		all, listErr := provider.List(ctx)
		if listed := slices.ContainsFunc(all, func(i cloud.Instance) bool { return i.ProviderID == id }); instance.ProviderID != id || !listed {
			t.Errorf("%s: got %+v, %v, and the list %+v, %v", when, instance, err, all, listErr)
		}
	}
	exists("running")
	p.Stop(id)
	exists("stopped")
	for _, status := range []int{Lost, http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		p.Faults.set(0, status, nil)
		_, err := provider.Get(ctx, id)
		_, listErr := provider.List(ctx)
		if p.Faults.set(0, 0, nil); err == nil || errors.Is(err, cloud.ErrGone) || listErr == nil {
			t.Errorf("with status %d: got %v, and for the list %v", status, err, listErr)
		}
	}
	p.Remove(id)
	if _, err := provider.Get(ctx, id); !errors.Is(err, cloud.ErrGone) {
		t.Errorf("removed: got %v", err)
	}
}

func (p Peer) crashes(t *testing.T) {
	ctx := t.Context()
	var m cloud.Machine
	ensure := func(ctx context.Context) error {
		_, err := Ensure(ctx, p.maker(), m)
		return err
	}
	remove := func(ctx context.Context) error { return Delete(ctx, p.maker(), m) }
	expect := func(want []string, when string, call int) {
		t.Helper()
		if got := p.Resources(); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Fatalf("%s at call %d there are %v, want %v", when, call, got, want)
		}
	}
	m = Machine(p.Spec)
	Must(t, ensure(ctx))
	whole := p.Resources()
	if Must(t, remove(ctx)); len(whole) == 0 {
		t.Fatal("a machine has no resources")
	}
	for call, making, deleting := 1, true, true; making || deleting; call++ {
		m = Machine(p.Spec)
		making = p.Faults.CrashAt(t, call, ensure)
		Must(t, ensure(ctx))
		expect(whole, "after a crash while making", call)

		deleting = p.Faults.CrashAt(t, call, remove)
		Must(t, remove(ctx))
		expect(nil, "after a crash while deleting", call)

		m = Machine(p.Spec)
		p.Faults.CrashAt(t, call, ensure)
		Must(t, remove(ctx))
		expect(nil, "after deleting what was cut short", call)
	}
}
