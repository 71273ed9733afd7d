package node

import (
	"context"
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/cloud"
)

func TestAnAddressDoesNotOutweighTheFirmware(t *testing.T) {
	addresses := []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.168.122.5"}}
	instances := []cloud.Instance{{ProviderID: "found", SystemUUID: "a", Addresses: addresses}}
	for uuid, want := range map[string]string{"A": "found", "": "found", "b": ""} {
		node := &corev1.Node{Status: corev1.NodeStatus{Addresses: addresses, NodeInfo: corev1.NodeSystemInfo{SystemUUID: uuid}}}
		if got := identify(node, instances).ProviderID; got != want {
			t.Errorf("a node with the UUID %q: got %q, want %q", uuid, got, want)
		}
	}
}

// renamed knows none of the ids that it once gave.
type renamed struct {
	instances []cloud.Instance
	err       error
}

func (renamed) Get(context.Context, string) (cloud.Instance, error) {
	return cloud.Instance{}, cloud.ErrGone
}

func (r renamed) List(context.Context) ([]cloud.Instance, error) { return r.instances, r.err }

func TestAnInstanceUnderAnotherIDIsNotGone(t *testing.T) {
	silent := errors.New("no answer")
	for _, tc := range []struct {
		provider renamed
		want     error
	}{
		{renamed{instances: []cloud.Instance{{ExternalID: "192.0.2.1"}}}, nil},
		{renamed{instances: []cloud.Instance{{ExternalID: "192.0.2.2"}}}, cloud.ErrGone},
		{renamed{err: silent}, silent},
	} {
		if _, err := lookUp(t.Context(), tc.provider, "old", "192.0.2.1"); !errors.Is(err, tc.want) {
			t.Errorf("%+v: got %v, want %v", tc.provider, err, tc.want)
		}
	}
}
