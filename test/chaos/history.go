// Package chaos checks what clients saw of a cluster while its servers failed. An end-to-end test makes such a history.
package chaos

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// A Value is the content of a counter. Count goes up by one with each write, and no two writes have one Writer.
type Value struct {
	Count  int
	Writer string
}

// A Call is a read of a counter, or a write that depends on its value.
type Call struct {
	Key        string
	Start, End time.Duration
	// Found is what a read returned, or what a write meant to replace.
	Found Value
	// Wrote is the zero Value for a read.
	Wrote   Value
	Outcome Outcome
}

// An Outcome is what a writer was told.
type Outcome int

const (
	// Done is an acknowledgement.
	Done Outcome = iota
	// Conflict says that the counter had another value.
	Conflict
	// Unknown is any other error. The write may take effect, also much later.
	Unknown
)

// A Change is an event of a watch on the counters.
type Change struct {
	Key     string
	Version int64
	Value   Value
}

// A Holding is an event of a watch on Services.
type Holding struct {
	Service, Address string
	Ended            bool
}

// A History is all that the clients saw. It ends with a read of each counter, which every watch has caught up with.
type History struct {
	Calls   []Call
	Watches [][]Change
	// Promised holds the address of each Service whose creation was acknowledged.
	Promised map[string]string
	// Dropped holds those for which a deletion was sent, answered or not.
	Dropped  map[string]bool
	Holdings []Holding
}

const checkTimeout = 5 * time.Minute

// Check returns every broken promise.
func (h History) Check() error {
	errs := []error{h.checkCalls(), h.checkAddresses()}
	for i, watch := range h.Watches {
		if err := h.checkWatch(watch); err != nil {
			errs = append(errs, fmt.Errorf("watch %d: %w", i, err))
		}
	}
	return errors.Join(errs...)
}

var counter = porcupine.Model{
	Init: func() any { return Value{} },
	Step: func(state, input, _ any) (bool, any) {
		switch call := input.(Call); {
		case call.Outcome == Conflict:
			return state != call.Found, state
		case call.Wrote == Value{}:
			return state == call.Found, state
		default:
			return state == call.Found, call.Wrote
		}
	},
}

// checkCalls leaves out a write of unknown outcome whose value nobody found, since then it had no effect:
// each write follows a read of what it replaces.
func (h History) checkCalls() (err error) {
	found := map[Value]bool{}
	for _, call := range h.Calls {
		found[call.Found] = true
	}
	byKey := map[string][]porcupine.Operation{}
	for _, call := range h.Calls {
		if call.Outcome == Unknown {
			if call.End = math.MaxInt64; !found[call.Wrote] {
				continue
			}
		}
		byKey[call.Key] = append(byKey[call.Key], porcupine.Operation{Input: call, Call: int64(call.Start), Return: int64(call.End)})
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		if result := porcupine.CheckOperationsTimeout(counter, byKey[key], checkTimeout); result != porcupine.Ok {
			err = errors.Join(err, fmt.Errorf("the calls on %s are not linearizable: %s", key, result))
		}
	}
	return err
}

func (h History) checkWatch(changes []Change) error {
	var version int64
	counts, seen := map[string]int{}, map[Value]bool{{}: true}
	for _, change := range changes {
		if counts[change.Key]++; change.Version <= version {
			return fmt.Errorf("it reorders: version %d follows %d", change.Version, version)
		} else if change.Value.Count != counts[change.Key] {
			return fmt.Errorf("it skips: %s goes to %d, not %d", change.Key, change.Value.Count, counts[change.Key])
		}
		version, seen[change.Value] = change.Version, true
	}
	for _, call := range h.Calls {
		if value := cmp.Or(call.Wrote, call.Found); call.Outcome == Done && !seen[value] {
			return fmt.Errorf("it skips: %s never has %v", call.Key, value)
		}
	}
	return nil
}

func (h History) checkAddresses() error {
	holders, ever := map[string]string{}, map[string]string{}
	for _, event := range h.Holdings {
		if other := holders[event.Address]; event.Ended {
			delete(holders, event.Address)
		} else if other != "" && other != event.Service {
			return fmt.Errorf("%s is given twice, to %s and %s", event.Address, other, event.Service)
		} else {
			holders[event.Address], ever[event.Service] = event.Service, event.Address
		}
	}
	for service, address := range h.Promised {
		if ever[service] != address || (!h.Dropped[service] && holders[address] != service) {
			return fmt.Errorf("the Service %s at %s is lost", service, address)
		}
	}
	return nil
}
